"""The servers, and what they run unattended."""

from pathlib import Path
from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Json
from omnigrpo.flows.process import Output

app = typer.Typer()

File = Annotated[
    Path | None,
    typer.Argument(
        metavar="FILE", help="Your recipes and their schedules. Without it they stay as they are."
    ),
]


@app.command()
def up(
    file: File = None,
    prefect_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Another is used if it is taken.")
    ] = 4200,
    mlflow_port: Annotated[int, typer.Option(min=0, max=65535, help="Likewise.")] = 5000,
    as_json: Json = False,
) -> None:
    """Start Prefect, MLflow and a worker for forms and schedules."""
    with Output(as_json) as output:
        from omnigrpo.flows.deployments import commands

        output.show(*commands.up(file, prefect_port, mlflow_port))


@app.command()
def down(as_json: Json = False) -> None:
    """Stop what `up` started, and the runs of its worker."""
    with Output(as_json) as output:
        from omnigrpo.flows.deployments import commands

        output.show(*commands.down())


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(help="The work pool. A new one is of the `process` type.")],
    file: File = None,
    as_json: Json = False,
) -> None:
    """Register the run forms and schedules at PREFECT_API_URL."""
    with Output(as_json) as output:
        from omnigrpo.flows.deployments import commands

        output.show(*commands.deploy(file, pool))
