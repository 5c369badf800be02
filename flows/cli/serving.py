"""The commands that start and stop the servers, and register deployments on them."""

import importlib
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows.cli.options import command
from omnigrpo.flows.cli.output import Report, as_yaml, command_line

REGISTERING = "omnigrpo.flows.deployments.registering"
EMBEDDED_POOL = "omnigrpo"

app = typer.Typer()

File = Annotated[
    Path | None,
    typer.Argument(
        metavar="FILE", help="Your recipes and their schedules. Without it they stay as they are."
    ),
]


@command(app)
def up(
    file: File = None,
    prefect_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Another is used if it is taken.")
    ] = 4200,
    mlflow_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Another is used if it is taken.")
    ] = 5000,
) -> Report:
    """Start Prefect, MLflow and a worker for forms and schedules."""
    from omnigrpo.flows.deployments.schedules import load_schedules
    from omnigrpo.infra.services.servers import SERVERS, servers, serving, start_worker

    schedules = load_schedules(file) if file else None
    # A shared server gets a pool for this machine alone, so that others' runs do not come here.
    pool = f"omnigrpo-{socket.gethostname()}" if SERVERS["prefect"].configured else EMBEDDED_POOL
    with (
        serving({"prefect": prefect_port, "mlflow": mlflow_port}),
        servers("prefect", meanwhile=lambda: importlib.import_module(REGISTERING)),
    ):
        # Only now, because Prefect reads its server's address on import.
        from omnigrpo.flows.deployments.registering import register

        registered = register(schedules, pool, _suffix(pool))
    with servers("prefect"):
        start_worker(pool)
    prefect, mlflow = SERVERS["prefect"].ui_address, SERVERS["mlflow"].ui_address
    lines = [f"Prefect  {prefect}", f"MLflow   {mlflow}", *_describe(registered, prefect)]
    lines.append(f"Stop them with: {command_line('down')}")
    return {"prefect_url": prefect, "mlflow_url": mlflow, **registered}, "\n".join(lines)


@command(app)
def down() -> Report:
    """Stop what `up` started, and the runs of its worker."""
    from omnigrpo.infra.services.servers import SERVERS, WORKER, runtime_folder
    from omnigrpo.infra.services.service import stop_service

    # The worker stops first, so that its runs can still record how they ended.
    return as_yaml({name: stop_service(runtime_folder(name)) for name in (WORKER, *SERVERS)})


@command(app)
def deploy(
    pool: Annotated[str, typer.Option(help="The work pool. A new one is of the `process` type.")],
    file: File = None,
) -> Report:
    """Register the run forms and schedules at PREFECT_API_URL."""
    from omnigrpo.flows.deployments.schedules import load_schedules
    from omnigrpo.infra.services.servers import SERVERS

    if not SERVERS["prefect"].configured:
        raise UserError(
            "Set PREFECT_API_URL to your Prefect server, or use `omnigrpo up` for one on this machine."
        )
    schedules = load_schedules(file) if file else None
    from omnigrpo.flows.deployments.registering import register  # slow, so bad input is refused first

    registered, prefect = register(schedules, pool, _suffix(pool)), SERVERS["prefect"].ui_address
    lines = [*_describe(registered, prefect), f"They run when a worker polls the pool {pool}."]
    return {"prefect_url": prefect, **registered}, "\n".join(lines)


def _suffix(pool: str) -> str:
    return "" if pool == EMBEDDED_POOL else f"-{pool}"


def _describe(registered: dict[str, Any], prefect_url: str | None) -> list[str]:
    form = next(iter(registered["deployments"].values()))
    lines = [f"New run  {prefect_url}/deployments/deployment/{form}/run"]
    lines += [f"Schedule {name}: {when}" for name, when in registered["schedules"].items()]
    return lines + [f"Removed  {name}, which the file no longer has" for name in registered["removed"]]
