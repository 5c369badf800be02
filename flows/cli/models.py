"""Published models, and what is stored."""

from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Json, Out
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
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.fetch(model, out))
