"""What a command refuses at once, beyond its recipe's review."""

from pathlib import Path

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, check_small_files
from omnigrpo.core.checkpoints.source import ModelSource, resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.keys import train_plan


def for_export(checkpoint: str) -> ModelSource:
    folder = Path(checkpoint).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(
            f"There is no folder {checkpoint}. Give the one that `omnigrpo train` or `convert` printed. "
            "A published model is exported already: `omnigrpo fetch` downloads it."
        )
    check_small_files(folder)
    return resolve_model(ModelSettings(source=str(Checkpoint(folder).folder)))


def require_trained(inputs: Inputs) -> None:
    if not train_plan(inputs).slot.folder.exists():
        raise UserError(
            f"{inputs.recipe.name} has not been trained with these settings. "
            "Run `omnigrpo train` first, or name the model to publish."
        )
