"""The whole flow, and each stage alone."""

from typing import Annotated

import typer

from omnigrpo.core.recipes.model import MODEL_HELP
from omnigrpo.flows.cli.options import Json, OptionalRecipe, Out, Recipe, Set, Verbose
from omnigrpo.flows.process import Output

app = typer.Typer()


@app.command()
def run(recipe: Recipe, overrides: Set = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Train, evaluate and publish a model, and promote it if better."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.run(recipe, overrides or []))


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Out,
    hf_config: Annotated[
        str | None, typer.Option(help="For a Megatron folder: the hub id or folder with its config.")
    ] = None,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Convert a model to our Megatron checkpoint."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import folder_commands

        output.show(*folder_commands.convert(source, out, hf_config, recipe, overrides or []))


@app.command()
def prepare(
    source: Annotated[str, typer.Argument(help="A folder, a file, s3://..., a hub id or a generator.")],
    out: Out,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check, split and shard a data set."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import folder_commands

        output.show(*folder_commands.prepare(source, out, recipe, overrides or []))


@app.command()
def train(recipe: Recipe, overrides: Set = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Train with GRPO, converting and preparing first if need be."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.train(recipe, overrides or []))


@app.command()
def export(
    checkpoint: Annotated[str, typer.Argument(help="A folder that convert or train made.")],
    out: Out,
    recipe: OptionalRecipe = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export our checkpoint as a Hugging Face folder."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import folder_commands

        output.show(*folder_commands.export(checkpoint, out, recipe, overrides or []))


@app.command()
def evaluate(
    recipe: Recipe,
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: model.source.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this, row by row.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score a model on the recipe's held-out sets."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.evaluate(recipe, overrides or [], model, against))


@app.command()
def monitor(recipe: Recipe, overrides: Set = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Score the champion anew, and flag a regression."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.monitor(recipe, overrides or []))


@app.command()
def publish(
    recipe: Recipe,
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: what the recipe trained.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Publish a model with its card, and register it in MLflow."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.publish(recipe, overrides or [], model))
