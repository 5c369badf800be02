"""Writes the manual's page of recipe keys: `python -m omnigrpo.core.recipes.reference`."""

import json
from typing import Literal, TypeAliasType, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from omnigrpo.core.recipes.keys import recipe_keys

INTRODUCTION = """\
# Recipe keys

Every key, with its default. [Recipes](recipes.md) says how to write, extend and override them.
A *convergence* key changes what is learnt or reported, so changing it makes new results.
An *execution* key changes only how fast or where the work is done, and results are reused.

`make docs` generates this page from the recipe model.
"""
TABLE_HEAD = "\n| Key | Default | Tag | Meaning |\n|---|---|---|---|"


def reference() -> str:
    lines = [INTRODUCTION + TABLE_HEAD]
    for key, field in recipe_keys():
        if isinstance(field.json_schema_extra, dict):
            default = to_jsonable_python(field.default)
            meaning = f"{field.description}{_choices(field)}".replace("|", "\\|")
            lines.append(
                f"| `{key}` | `{json.dumps(default)}` | {field.json_schema_extra['tag']} | {meaning} |"
            )
        elif "." not in key:
            lines.append(f"\n## {key}\n\n{field.description}\n{TABLE_HEAD}")
    return "\n".join(lines) + "\n"


def _choices(field: FieldInfo) -> str:
    literals = _literals(field.annotation)
    return f" Values: {', '.join(f'`{value}`' for value in literals)}." if literals else ""


def _literals(annotation: object) -> list[object]:
    if isinstance(annotation, TypeAliasType):
        return _literals(annotation.__value__)
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for argument in get_args(annotation) for value in _literals(argument)]


if __name__ == "__main__":
    print(reference(), end="")
