"""A recipe's dotted keys."""

from collections.abc import Iterator
from typing import Any, get_args

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import Section


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field, sections included, in the order of the model."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for nested in _sections_in(field.annotation):
            yield from recipe_keys(nested, f"{prefix}{name}.")


def section_keys() -> set[str]:
    return {key for key, field in recipe_keys() if _sections_in(field.annotation) == [field.annotation]}


def _sections_in(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections_in(argument)]
