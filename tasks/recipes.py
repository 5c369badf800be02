"""A recipe as a command on this machine runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

from omnigrpo.core.recipes.changes import Changes, changed
from omnigrpo.core.recipes.loading import load_with_preset
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.runtimes.local import gpu_defaults
from omnigrpo.tasks.engine import is_local


def load_for_this_machine(
    name: str, overrides: Sequence[str] = (), changes: Mapping[str, Any] | None = None
) -> tuple[Recipe, Changes]:
    """Load a recipe, and return it with the keys that its GPU preset and this machine's GPUs have set."""
    recipe, preset = load_with_preset(name, overrides, changes)
    defaults = gpu_defaults(recipe) if is_local(recipe.cluster) else {}
    return changed(recipe, defaults), preset | defaults
