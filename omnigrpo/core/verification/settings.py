"""Whether a recipe is still the one that an item speaks of."""

from collections.abc import Iterator, Mapping
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import Section
from omnigrpo.core.verification.card import Setup


def convergence_of(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, tag, value in _keys(recipe) if tag == "convergence"}


def changes_since(then: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """A key that did not exist then is taken to have had its default, which keeps what came before it."""
    before = convergence_of(Recipe()) | dict(then)
    return [
        f"{key} from {before[key]} to {value}"
        for key, value in convergence_of(recipe).items()
        if before[key] != value
    ]


def require_the_setups(recipe: Recipe, setup: Setup, planned: Recipe) -> None:
    """A site may change how the `planned` recipe is executed, but not what the setup is there to show."""
    own = {override.partition("=")[0].strip() for override in setup.overrides} - {"cluster.image"}
    wanted = {key: value for key, tag, value in _keys(planned) if tag == "convergence" or key in own}
    if changed := [key for key, _, value in _keys(recipe) if wanted.get(key, value) != value]:
        raise UserError(
            f"With another {', '.join(changed)} this is not the card's setup. Set only execution keys that "
            "the setup leaves alone, or add a setup to the card."
        )


def _keys(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key, its tag and its JSON value."""
    dumped = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), Section):
            yield from _keys(value, f"{prefix}{name}.")
        elif isinstance(field.json_schema_extra, dict):
            yield prefix + name, field.json_schema_extra["tag"], dumped[name]
