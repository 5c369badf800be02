"""`up`, `down` and `deploy`. Prefect reads its server's address on import, so it is imported late."""

import importlib
import socket
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.flows import reports
from omnigrpo.flows.deployments.schedules import Schedules, load_schedules
from omnigrpo.flows.process import Report
from omnigrpo.infra.services.servers import SERVERS, WORKER, runtime_folder, servers, serving, start_worker
from omnigrpo.infra.services.service import stop_service

REGISTERING = "omnigrpo.flows.deployments.registering"
EMBEDDED_POOL = "omnigrpo"


def up(file: Path | None, prefect_port: int, mlflow_port: int) -> Report:
    schedules = load_schedules(file) if file else None
    # On a server that others use too, their runs must not come to this machine.
    pool = f"omnigrpo-{socket.gethostname()}" if SERVERS["prefect"].configured else EMBEDDED_POOL
    with (
        serving({"prefect": prefect_port, "mlflow": mlflow_port}),
        servers("prefect", meanwhile=lambda: importlib.import_module(REGISTERING)),
    ):
        registered = _register(schedules, pool)
    with servers("prefect"):
        start_worker(pool)
    prefect, mlflow = SERVERS["prefect"].ui_address, SERVERS["mlflow"].ui_address
    lines = [f"Prefect  {prefect}", f"MLflow   {mlflow}", *_describe(registered)]
    lines.append(f"Stop them with: {reports.command('down')}")
    return {"prefect_url": prefect, "mlflow_url": mlflow, **registered}, "\n".join(lines)


def down() -> Report:
    """The worker goes first, so that its runs can still record how they ended."""
    states = {name: stop_service(runtime_folder(name)) for name in (WORKER, *SERVERS)}
    return states, reports.of_values(states)


def deploy(file: Path | None, pool: str) -> Report:
    if not SERVERS["prefect"].configured:
        raise UserError(
            "Set PREFECT_API_URL to your Prefect server, or use `omnigrpo up` for one on this machine."
        )
    schedules = load_schedules(file) if file else None
    registered = _register(schedules, pool)
    lines = [*_describe(registered), f"They run when a worker polls the pool {pool}."]
    return {"prefect_url": SERVERS["prefect"].ui_address, **registered}, "\n".join(lines)


def _register(schedules: Schedules | None, pool: str) -> dict[str, Any]:
    from omnigrpo.flows.deployments.registering import register

    return register(schedules, pool, suffix="" if pool == EMBEDDED_POOL else f"-{pool}")


def _describe(registered: dict[str, Any]) -> list[str]:
    form = next(iter(registered["deployments"].values()))
    lines = [f"New run  {SERVERS['prefect'].ui_address}/deployments/deployment/{form}/run"]
    lines += [f"Schedule {name}: {when}" for name, when in registered["schedules"].items()]
    return lines + [f"Removed  {name}, which the file no longer has" for name in registered["removed"]]
