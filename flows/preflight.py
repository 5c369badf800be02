"""What each flow refuses at once. The command line calls these too, before it starts any server."""

from pathlib import Path

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.errors import UserError
from omnigrpo.core.models.source import ModelSource, resolve_model
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.published import location
from omnigrpo.infra.runtimes.choice import check_can_sample
from omnigrpo.tasks.inputs import Inputs
from omnigrpo.tasks.plans import evaluation_gpus, publish_root, train_plan


def for_run(recipe: Recipe) -> Inputs:
    inputs = for_train(recipe)
    for_publish(recipe)
    return inputs


def for_train(recipe: Recipe) -> Inputs:
    inputs = Inputs.resolve(recipe)
    check_can_sample(recipe.cluster, recipe.cluster.nodes, recipe.cluster.gpus_per_node)
    return inputs


def for_evaluate(recipe: Recipe) -> Inputs:
    inputs = Inputs.resolve(recipe)
    check_can_sample(recipe.cluster, 1, evaluation_gpus(recipe))
    return inputs


def for_export(checkpoint: str) -> ModelSource:
    folder = Checkpoint(Path(checkpoint).expanduser().resolve()).folder
    return resolve_model(ModelSettings(source=str(folder)))


def for_publish(recipe: Recipe) -> None:
    location(f"{publish_root(recipe)}/KEY").check_writable()


def require_trained(inputs: Inputs) -> None:
    if not train_plan(inputs).slot.folder.exists():
        raise UserError(
            f"{inputs.recipe.name} has not been trained with these settings. "
            "Run `omnigrpo train` first, or name the model to publish."
        )
