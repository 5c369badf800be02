"""The run form, as a JSON schema. Prefect's UI draws it, and its server refuses what does not match.

The form fills in every default that it finds, and would so overwrite the chosen recipe with the
defaults of our classes. So the keys are offered without them, and a blank leaves a key as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from omnigrpo.core.recipes.recipe import Recipe

type Schema = dict[str, Any]

DRAWN = ("type", "anyOf", "enum", "items", "description")


def form(recipes: Sequence[str], own_fields: Mapping[str, Schema], required: Sequence[str]) -> Schema:
    whole = Recipe.model_json_schema()
    keys = _inlined(whole, whole.pop("$defs"))
    fields = {
        "recipe": {
            "type": "string",
            "enum": list(recipes),
            "description": "Read when the run starts. It runs as it stands unless you change it below.",
        },
        **own_fields,
        "changes": {
            **_drawn_keys(keys),
            "if": {},  # always; the UI draws no `then`
            "then": _checked(keys),
            "description": "For this run only. A blank field keeps the recipe's value. Give absolute paths.",
        },
        "overrides": {
            "type": "array",
            "items": {"type": "string", "pattern": r"^\s*[a-z_]+(\.[^=]+)?\s*="},
            "description": "More changes, each as for `--set`: `train.steps=10`, or `model.revision=null`.",
        },
    }
    return _object(fields) | {"title": "Parameters", "required": ["recipe", *required]}


def nightly_form(recipe: str, fields: Mapping[str, Schema]) -> Schema:
    """One recipe only: a night's rows and budget are kept under its name."""
    only = {"type": "string", "enum": [recipe], "description": "It is read when the run starts."}
    return _object({"recipe": only, **fields}) | {"title": "Parameters", "required": ["recipe", "timezone"]}


def _object(fields: Mapping[str, Schema]) -> Schema:
    properties = {
        name: {**field, "title": name, "position": place}
        for place, (name, field) in enumerate(fields.items())
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _drawn(field: Schema) -> Schema:
    """A section has two tabs, so that it stays folded until it is wanted."""
    if "tag" in field:
        return {key: value for key, value in _value(field).items() if key in DRAWN}
    tabs = [{"type": "null", "title": "As in the recipe"}, _drawn_keys(field) | {"title": "Change"}]
    return {"anyOf": tabs, "description": field["description"]}


def _drawn_keys(section: Schema) -> Schema:
    return _object({name: _drawn(field) for name, field in section["properties"].items()})


def _checked(field: Schema) -> Schema:
    """The limits stand apart from the tabs, inside which the UI could only say that neither matches."""
    if "tag" in field:
        return {key: value for key, value in _value(field).items() if key != "description"}
    return {"properties": {name: _checked(inner) for name, inner in field["properties"].items()}}


def _value(field: Schema) -> Schema:
    kinds = [kind for kind in field.get("anyOf", [{}]) if kind != {"type": "null"}]
    value = {key: item for key, item in field.items() if key not in ("anyOf", "default", "tag")}
    value = (kinds[0] if len(kinds) == 1 else {"anyOf": kinds}) | value
    if value.get("type") == "boolean":
        # The UI's switch cannot be blank: untouched, it sends false. Its list of texts can.
        return value | {"type": "string", "enum": ["true", "false"]}
    return value


def _inlined(schema: Any, definitions: Schema) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$ref"}
