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
    for_publish(recipe)
    return for_train(recipe)


def for_train(recipe: Recipe) -> Inputs:
    inputs = _for_sampling(recipe, recipe.cluster.nodes, recipe.cluster.gpus_per_node)
    parallel = recipe.train.parallel
    if parallel.ranks_per_replica * parallel.ep > 1 and not train_plan(inputs).slot.folder.exists():
        # These load torch, which takes seconds, so only when there is something to find.
        from omnigrpo.core.models.layout import check_layout
        from omnigrpo.core.models.registry import load_family

        check_layout(load_family(inputs.model.metadata_folder()), parallel, recipe.cluster.world_size)
    return inputs


def for_evaluate(recipe: Recipe) -> Inputs:
    return _for_sampling(recipe, 1, evaluation_gpus(recipe))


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


def _for_sampling(recipe: Recipe, nodes: int, gpus: int) -> Inputs:
    """The quick checks come first: hashing the data can take minutes."""
    resolve_model(recipe.model)
    check_can_sample(recipe.cluster, nodes, gpus)
    return Inputs.resolve(recipe)
