"""The command line's names and options. Everything slow is imported later, so `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from omnigrpo.flows.process import Output, guard

app = typer.Typer(
    help="GRPO for vision-language models, from a checkpoint to a published model.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

MODEL_HELP = "A hub id, a Hugging Face folder, a checkpoint, s3://..., or models:/NAME@ALIAS."

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A shipped recipe's name, or a YAML file.")]
OptionalRecipe = Annotated[str | None, typer.Option("--recipe", help="Take the other settings from this.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the jobs' logs as they run.")]


@app.command()
def run(recipe: Recipe, overrides: Set = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Convert, prepare, evaluate, train, export, evaluate again and publish."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.run(recipe, overrides or []))


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="A hub id, a Hugging Face folder or a Megatron folder.")],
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
def publish(
    recipe: Recipe,
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Default: what the recipe trained.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Publish a model with its card and checksums, and register it in MLflow."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import recipe_commands

        output.show(*recipe_commands.publish(recipe, overrides or [], model))


@app.command()
def fetch(
    model: Annotated[str, typer.Argument(help="A published folder, s3://..., or models:/NAME@ALIAS.")],
    out: Out,
    as_json: Json = False,
) -> None:
    """Download a published model and verify it."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.fetch(model, out))


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response` and `answer`.")],
    recipe: OptionalRecipe = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Grade responses against their answers."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.grade(file, recipe, overrides or []))


@app.command()
def bench(
    name: Annotated[str, typer.Argument(help="The benchmark, such as step, convert or prepare.")],
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Time a part of omnigrpo beside its peer."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.bench(name, overrides or []))


@app.command()
def up(
    prefect_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Another is used if it is taken.")
    ] = 4200,
    mlflow_port: Annotated[int, typer.Option(min=0, max=65535, help="Likewise.")] = 5000,
    as_json: Json = False,
) -> None:
    """Serve the Prefect and MLflow UIs on the stored runs, until `down`."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.up(prefect_port, mlflow_port))


@app.command()
def down(as_json: Json = False) -> None:
    """Stop the servers that `up` started."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.down())


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    sys.exit(guard(lambda: app(arguments, standalone_mode=False), as_json="--json" in arguments))
