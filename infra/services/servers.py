"""Finds the configured Prefect and MLflow servers or starts embedded ones, and starts Prefect's worker."""

import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.environment import environment, no_proxy_for_loopback
from omnigrpo.infra.host.home import home
from omnigrpo.infra.services.service import (
    HOST,
    PYTHON,
    Launch,
    Service,
    keepalive_of,
    release,
    supervisor_of,
)
from omnigrpo.infra.storage.in_use_locks import try_lock

WAIT_SECONDS = 3  # for a server that is just ending
# These services poll for automations, paused runs and concurrency leases, none of which we use.
IDLE_PREFECT_SERVICES = ("CLEANUP_RECONCILER", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "TRIGGERS")
WORKER = "worker"
WORKER_GRACE_SECONDS = 90  # for its runs to stop their jobs, and record that

type ServerName = Literal["prefect", "mlflow"]


@dataclass(frozen=True)
class Server:
    name: ServerName
    variable: str  # where its clients look for it
    api_path: str
    launch: Callable[[Path, int], Launch]

    @property
    def configured(self) -> str | None:
        return os.environ.get(self.variable) or None

    @property
    def state(self) -> Path:
        return home() / "servers" / self.name

    @property
    def runtime_folder(self) -> Path:
        return runtime_folder(self.name)

    @property
    def ui_address(self) -> str | None:
        """The address for a browser, or None if the server ends with this process."""
        if self.configured:
            address = _prefect_ui(self.configured) if self.name == "prefect" else self.configured
            return re.sub(r"//[^/@]+@", "//", address).rstrip("/").removesuffix(self.api_path)
        supervisor = supervisor_of(self.runtime_folder)
        stays = keepalive_of(self.runtime_folder).find() and supervisor.find()
        return f"http://{HOST}:{supervisor.detail('port')}" if stays else None

    @property
    def _unfinished(self) -> Path:
        return self.state / "being-created"

    def join(self, preferred_port: int = 0) -> Service:
        return Service(self.name, self.runtime_folder, self._launch_on_valid_state, preferred_port)

    def wait(self, service: Service) -> None:
        service.wait_until(lambda: service.answers(f"{self.api_path}/health"))
        self._unfinished.unlink(missing_ok=True)

    def _launch_on_valid_state(self, port: int) -> Launch:
        with ExitStack() as on_failure:
            on_failure.callback(os.close, owner := _claim_state(self.state, self.variable))
            # A first start that was interrupted leaves half a schema, from which neither server recovers.
            if self._unfinished.exists():
                shutil.rmtree(self.state)
            if not self.state.exists():
                self.state.mkdir(parents=True)
                self._unfinished.touch()
            on_failure.pop_all()
        return replace(self.launch(self.state, port), locks=[owner])


def _launch_prefect(state: Path, port: int) -> Launch:
    url = f"http://{HOST}:{port}"
    settings = {
        "PREFECT_HOME": str(state),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{state}/prefect.db",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,  # the default lets any web page call the API
        "PREFECT_SERVER_MEMO_STORE_PATH": str(state / "memo_store.toml"),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(state / "ui"),  # the default is inside site-packages
        "PREFECT__SERVER_FINAL": "1",
        **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in IDLE_PREFECT_SERVICES},
    }
    command = [*PYTHON, "-m", "uvicorn", "--factory", "omnigrpo.infra.services.prefect_app:create_app"]
    command += [f"--host={HOST}", f"--port={port}", "--no-access-log", "--timeout-graceful-shutdown=2"]
    return Launch(command, settings, grace_seconds=10, cwd=state)


def _launch_mlflow(state: Path, port: int) -> Launch:
    command = [*PYTHON, "-m", "omnigrpo.infra.services.mlflow_app", "server", "--workers=1"]
    command += [
        f"--host={HOST}",
        f"--port={port}",
        f"--backend-store-uri=sqlite:///{state}/mlflow.db",
        f"--artifacts-destination={state}/artifacts",
    ]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    return Launch(command, settings, cwd=state)


SERVERS: dict[ServerName, Server] = {
    "prefect": Server("prefect", "PREFECT_API_URL", "/api", _launch_prefect),
    "mlflow": Server("mlflow", "MLFLOW_TRACKING_URI", "", _launch_mlflow),
}


@contextmanager
def servers(*names: ServerName, meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Set each server's variable inside the block. Those not configured start while `meanwhile` runs."""
    with _joined(dict.fromkeys(names, 0)) as services, ExitStack() as stack:
        for server, service in services.items():
            stack.enter_context(environment(_client_settings(server, service)))
        meanwhile()
        for server, service in services.items():
            server.wait(service)
        yield


@contextmanager
def serving(ports: dict[ServerName, int]) -> Iterator[None]:
    """Start the servers that are not configured. If the block succeeds, they outlive this process."""
    with _joined(ports) as services:
        yield
        for server, service in services.items():
            server.wait(service)
            service.keep_alive()


def start_worker(pool: str) -> None:
    """Start the worker of `omnigrpo up`, inside `servers("prefect")`. Its runs get our environment."""
    service = Service("The worker", runtime_folder(WORKER), partial(_launch_worker, pool))
    try:
        service.wait_until(lambda: service.answers("/health"))
        service.keep_alive()
    finally:
        release(service)


def runtime_folder(name: str) -> Path:
    """Return a server's folder for leases and process ids. It is per host, as hosts may share a home."""
    return home() / "servers" / "running" / socket.gethostname() / name


@contextmanager
def _joined(ports: dict[ServerName, int]) -> Iterator[dict[Server, Service]]:
    services = {}
    try:
        for server in (SERVERS[name] for name in ports if not SERVERS[name].configured):
            services[server] = server.join(ports[server.name])
        yield services
    finally:
        release(*services.values())


def _client_settings(server: Server, service: Service) -> dict[str, str]:
    settings = {server.variable: service.url + server.api_path, **no_proxy_for_loopback()}
    if server.name == "prefect":
        settings["PREFECT_HOME"] = str(server.state)  # else the user's own profile would apply
    return settings


def _claim_state(state: Path, variable: str) -> int:
    """Lock a server's state folder for this host and return the descriptor, or refuse and name the owner."""
    lock = state.with_name(f"{state.name}.owner")  # beside it, as a half-made state is removed
    lock.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + WAIT_SECONDS
    while not try_lock(descriptor):
        if time.monotonic() > deadline:
            os.close(descriptor)
            owner = lock.read_text(errors="replace") or "another machine"
            raise UserError(
                f"The embedded {state.name} server of this OMNIGRPO_HOME is running on {owner}, and its "
                f"database in {state} takes one server at a time. Work on {owner}, or run `omnigrpo down` "
                f"there and let its runs end. To work on both, set {variable} to a server that both reach."
            )
        time.sleep(0.1)
    os.ftruncate(descriptor, 0)
    os.write(descriptor, socket.gethostname().encode())
    os.fsync(descriptor)
    return descriptor


def _launch_worker(pool: str, port: int) -> Launch:
    command = [*PYTHON, "-m", "omnigrpo.infra.worker", f"--pool={pool}", "--with-healthcheck"]
    settings = {
        "OMNIGRPO_HOME": str(home()),  # runs start in another folder
        "PREFECT_WORKER_QUERY_SECONDS": "3",
        "PREFECT_WORKER_WEBSERVER_HOST": HOST,
        "PREFECT_WORKER_WEBSERVER_PORT": str(port),
    }
    return Launch(command, settings, WORKER_GRACE_SECONDS, cwd=runtime_folder(WORKER))


def _prefect_ui(api_url: str) -> str:
    """Return the address of Prefect's UI, which Prefect Cloud or a team may serve from another host."""
    cloud = r"https://api\.prefect\.cloud/api/accounts/([^/]+)/workspaces/"
    pages = r"https://app.prefect.cloud/account/\1/workspace/"
    return os.environ.get("PREFECT_UI_URL") or re.sub(cloud, pages, api_url)
