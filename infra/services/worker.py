"""The Prefect worker of `omnigrpo up`, which runs what is scheduled or started in the UI."""

from functools import partial

from omnigrpo.infra.host.home import home
from omnigrpo.infra.services.servers import runtime_folder
from omnigrpo.infra.services.service import HOST, PYTHON, Launch, Service, release

WORKER = "worker"
GRACE_SECONDS = 90  # for its runs to stop their jobs, and record that


def start_worker(pool: str) -> None:
    """Call this inside `servers("prefect")`. The worker, and so its runs, get this process's environment."""
    service = Service("The worker", runtime_folder(WORKER), partial(_launch, pool))
    try:
        service.wait_until(lambda: service.answers("/health"))
        service.hold()
    finally:
        release(service)


def _launch(pool: str, port: int) -> Launch:
    command = [*PYTHON, "-m", "omnigrpo.infra.worker", f"--pool={pool}", "--with-healthcheck"]
    settings = {
        "OMNIGRPO_HOME": str(home()),  # runs start in another folder
        "PREFECT_WORKER_QUERY_SECONDS": "3",
        "PREFECT_WORKER_WEBSERVER_HOST": HOST,
        "PREFECT_WORKER_WEBSERVER_PORT": str(port),
    }
    return Launch(command, settings, GRACE_SECONDS, cwd=runtime_folder(WORKER))
