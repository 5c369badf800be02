"""What each flow refuses at once. The command line calls these too, before it starts any server."""

import sys
from collections.abc import Collection
from pathlib import Path

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.errors import UserError
from omnigrpo.core.models.source import ModelSource, resolve_model
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.tasks.inputs import Inputs
from omnigrpo.tasks.plans import train_plan
from omnigrpo.tasks.review.review import STAGES, require_runnable


def for_run(recipe: Recipe) -> Inputs:
    return _checked_inputs(recipe, STAGES)


def for_train(recipe: Recipe) -> Inputs:
    return _checked_inputs(recipe, ("convert", "prepare", "train"))


def for_evaluate(recipe: Recipe) -> Inputs:
    return _checked_inputs(recipe, ("prepare", "evaluate"))


def for_export(checkpoint: str) -> ModelSource:
    folder = Checkpoint(Path(checkpoint).expanduser().resolve()).folder
    return resolve_model(ModelSettings(source=str(folder)))


def for_publish(recipe: Recipe) -> None:
    require_runnable(recipe, ("publish",))


def require_trained(inputs: Inputs) -> None:
    if not train_plan(inputs).slot.folder.exists():
        raise UserError(
            f"{inputs.recipe.name} has not been trained with these settings. "
            "Run `omnigrpo train` first, or name the model to publish."
        )


def _checked_inputs(recipe: Recipe, stages: Collection[str]) -> Inputs:
    """The quick checks come first: hashing the data can take minutes."""
    for warning in require_runnable(recipe, stages).found.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return Inputs.resolve(recipe)
