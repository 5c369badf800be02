"""The commands that run the whole flow, or one stage of it."""

from typing import Annotated

import typer

from omnigrpo.flows import MODEL_HELP
from omnigrpo.flows.cli.options import OptionalRecipe, Out, Recipe, Set, command
from omnigrpo.flows.cli.output import Report

app = typer.Typer()


@command(app, runs_jobs=True)
def run(recipe: Recipe, overrides: Set = None) -> Report:
    """Train, evaluate and publish a model, and promote it if better."""
    from omnigrpo.flows.cli.launch import run_flow

    return run_flow("run", recipe, overrides)


@command(app, runs_jobs=True)
def convert(
    source: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Out,
    hf_config: Annotated[
        str | None, typer.Option(help="For a Megatron folder: the hub id or folder with its config.")
    ] = None,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Convert a model to our Megatron checkpoint."""
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.flows.cli.launch import run_job
    from omnigrpo.tasks.stages.inputs import resolve_source
    from omnigrpo.tasks.stages.keys import convert_job

    given = [f"model.source={source}", *([f"model.hf_config={hf_config}"] if hf_config else [])]
    loaded = load_recipe(recipe, given + (overrides or []))
    return run_job(convert_job(loaded, resolve_source(loaded.model)), loaded, out)


@command(app, runs_jobs=True)
def prepare(
    source: Annotated[str, typer.Argument(help="A folder, a file, s3://..., a hub id or a generator.")],
    out: Out,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Check, split and shard a data set."""
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.flows.cli.launch import run_job
    from omnigrpo.tasks.stages.inputs import Inputs
    from omnigrpo.tasks.stages.keys import prepare_job

    loaded = load_recipe(recipe, [f"data.source={source}", *(overrides or [])])
    return run_job(prepare_job(Inputs.resolve(loaded)), loaded, out)


@command(app, runs_jobs=True)
def sft(recipe: Recipe, overrides: Set = None) -> Report:
    """Warm a model up on the rows' responses, with no GRPO."""
    from omnigrpo.flows.cli.launch import run_flow

    return run_flow("sft", recipe, overrides)


@command(app, runs_jobs=True)
def train(recipe: Recipe, overrides: Set = None) -> Report:
    """Train with GRPO, after any earlier stage that is missing."""
    from omnigrpo.flows.cli.launch import run_flow

    return run_flow("train", recipe, overrides)


@command(app, runs_jobs=True)
def export(
    checkpoint: Annotated[str, typer.Argument(help="A folder from convert, sft or train.")],
    out: Out,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Export our checkpoint as a Hugging Face folder."""
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.flows.cli.launch import run_job
    from omnigrpo.infra.storage.in_use_locks import hold
    from omnigrpo.tasks.stages.inputs import resolve_checkpoint
    from omnigrpo.tasks.stages.keys import export_job
    from omnigrpo.tasks.stages.lineage import trained_as

    loaded, source = load_recipe(recipe, overrides or []), resolve_checkpoint(checkpoint)
    hold(folder := source.weights_folder())
    return run_job(export_job(loaded, folder, source.identity, source.pin, trained_as(source)), loaded, out)


@command(app, runs_jobs=True)
def evaluate(
    recipe: Recipe,
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: model.source.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this, row by row.")
    ] = None,
    overrides: Set = None,
) -> Report:
    """Score a model on the recipe's held-out sets."""
    from omnigrpo.flows.cli.launch import run_flow

    return run_flow("evaluate", recipe, overrides, model=model, against=against)


@command(app, runs_jobs=True)
def monitor(recipe: Recipe, overrides: Set = None) -> Report:
    """Score the champion again, and flag a regression."""
    from omnigrpo.flows.cli.launch import run_flow

    return run_flow("monitor", recipe, overrides)


@command(app, runs_jobs=True)
def publish(
    recipe: Recipe,
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: what the recipe trained.")
    ] = None,
    overrides: Set = None,
) -> Report:
    """Publish a model with its card, and register it in MLflow."""
    from omnigrpo.flows.cli.launch import run_flow

    if model:
        return run_flow("publish", recipe, overrides, model=model)
    # The model card needs both scores, so this runs the whole flow and reuses its training.
    return run_flow("run", recipe, overrides, must_be_trained=True)
