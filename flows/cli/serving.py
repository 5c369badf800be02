"""The servers, and what they run unattended."""

from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Json
from omnigrpo.flows.process import Output

app = typer.Typer()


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
