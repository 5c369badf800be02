"""Builds the run forms as JSON schemas. Prefect's UI draws them, and its server validates against them.

The form fills in every default that it finds, and would so overwrite the chosen recipe with the
defaults of our classes. So the keys are offered without them, and a blank leaves a key as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from omnigrpo.core.recipes.recipe import Recipe

type Schema = dict[str, Any]

LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "pattern")
_OVERRIDE = {"type": "string", "pattern": r"^\s*[a-z_]+(\.[^=]+)?\s*="}


def form(recipes: Sequence[str], own_fields: Mapping[str, Schema], required: Sequence[str]) -> Schema:
    whole = Recipe.model_json_schema()
    definitions = whole.pop("$defs")
    fields = {
        "recipe": {
            "type": "string",
            "enum": list(recipes),
            "description": (
                "To open this list, or any below, press the down arrow key in it. The recipe is read when "
                "the run starts, and runs as it stands unless you change it below."
            ),
        },
        **own_fields,
        "changes": {
            **_keys(_inlined(whole, definitions)),
            "description": "For this run only. A blank field keeps the recipe's value. Give absolute paths.",
        },
        "overrides": {
            "type": "array",
            "items": _OVERRIDE,
            "description": "More changes, each as for `--set`: `train.steps=10`, or `model.revision=null`.",
        },
    }
    return _object(fields) | {"title": "Parameters", "required": ["recipe", *required]}


def nightly_form(recipe: str, fields: Mapping[str, Schema]) -> Schema:
    """Return a nightly run's form. It offers one recipe, as rows and budget are kept under its name."""
    only = {"type": "string", "enum": [recipe], "description": "It is read when the run starts."}
    own = {name: _value(field) for name, field in fields.items()}
    return _object({"recipe": only, **own}) | {"title": "Parameters", "required": ["recipe", "timezone"]}


def verify_form(card: str, setup: str) -> Schema:
    fields: dict[str, Schema] = {
        "card": {"type": "string", "enum": [card]},
        "setup": {"type": "string", "enum": [setup]},
        "overrides": {"type": "array", "items": _OVERRIDE, "description": "Execution keys, as for `--set`."},
    }
    return _object(fields) | {"title": "Parameters", "required": ["card", "setup"]}


def _object(fields: Mapping[str, Schema]) -> Schema:
    properties = {
        name: {**field, "title": name, "position": place}
        for place, (name, field) in enumerate(fields.items())
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _keys(section: Schema) -> Schema:
    fields = section["properties"]
    return _object({name: _field(it) for name, it in fields.items()})


def _field(field: Schema) -> Schema:
    for kind in field.get("anyOf", ()):
        if "properties" in kind:  # a section that a recipe may leave out
            return _folded(kind | {"description": field["description"]})
    return _value(field) if "tag" in field else _folded(field)


def _folded(section: Schema) -> Schema:
    """Show a recipe's section as two tabs, so that it stays closed until it is needed.

    Its keys are declared outside the tabs: for a bad value inside one, the UI only says that no tab matches.
    """
    keys = _keys(section)
    names: Schema = {name: {} for name in keys["properties"]}  # the UI finds a value's tab by these
    tabs = [
        {"type": "null", "title": "As in the recipe"},
        {"type": keys.pop("type"), "title": "Change", "properties": names},
    ]
    return keys | {"anyOf": tabs, "description": section["description"]}


def _value(field: Schema) -> Schema:
    kinds = [kind for kind in field.get("anyOf", [{}]) if kind != {"type": "null"}]
    value = {key: item for key, item in field.items() if key not in ("anyOf", "default", "tag")}
    value = (kinds[0] if len(kinds) == 1 else {"anyOf": kinds}) | value
    if "boolean" in (kind.get("type") for kind in (value, *kinds)):
        # The UI's switch cannot be blank: untouched, it sends false. A drop-down list can be.
        words = [kind["const"] for kind in value.pop("anyOf", ()) if "const" in kind]
        return value | {"type": "string", "enum": ["true", "false", *words]}
    # The UI leaves a limit out of its own check unless it is inside an `allOf`.
    limits = {key: value.pop(key) for key in LIMITS if key in value}
    if value.get("type") in ("number", "integer"):
        # The UI's box for numbers drops the `e` of 1e-5. Where it sees no type it shows a box for JSON.
        limits = {"allOf": [{"type": value.pop("type"), **limits}]}
    return value | {"allOf": [limits]} if limits else value


def _inlined(schema: Any, definitions: Schema) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$ref"}
