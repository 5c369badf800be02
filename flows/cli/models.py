"""Published models, and what is stored."""

from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Json, Out, Set
from omnigrpo.flows.process import Output

app = typer.Typer()


@app.command()
def fetch(
    model: Annotated[str, typer.Argument(help="A published folder, s3://..., or models:/NAME@ALIAS.")],
    out: Out,
    as_json: Json = False,
) -> None:
    """Download a published model and verify it."""
    with Output(as_json) as output:
        from omnigrpo.flows import model_commands

        output.show(*model_commands.fetch(model, out))


@app.command()
def rollback(
    name: Annotated[str, typer.Argument(help="The registered model's name, or its recipe's YAML file.")],
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Go to this version instead.")] = None,
    as_json: Json = False,
) -> None:
    """Give the champion alias back to the model that had it before. May be repeated."""
    with Output(as_json) as output:
        from omnigrpo.flows import model_commands

        output.show(*model_commands.rollback(name, to))


@app.command()
def clean(
    recipe: Annotated[str | None, typer.Argument(help="Take `retention` from this recipe.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Clear old results, copies, logs and optimizer state."""
    with Output(as_json) as output:
        from omnigrpo.flows import model_commands

        output.show(*model_commands.clean(recipe, overrides or [], dry_run))
