"""Starts a node's Ray processes as our children. Ray's internals let us start fewer, behind a token."""

import contextlib
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.infra.host.caches import writable_caches
from omnigrpo.infra.host.environment import NO_TELEMETRY
from omnigrpo.infra.host.processes import end_descendants
from omnigrpo.infra.ray.topology import address_environment, node_resources

# Ray's CPUs only count reservations. With too few, a stage's actors would wait for each other forever.
FEWEST_CPUS = 32
START_ATTEMPTS = 3
OPEN_FILES = 65536  # as `ray.init` asks for
# Ray would lower its workers' priority, and ranks would starve behind anything else on the node.
FULL_PRIORITY = {"RAY_worker_niceness": "0"}
# An idle cluster should leave the cores to training.
FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


@dataclass(frozen=True)
class NodeSettings:
    head: str | None  # None makes this node the head
    host: str | None
    gpus: int | None
    port: int
    jobs_host: str | None
    jobs_port: int | None


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Configure a private Ray, and end its processes on exit. Enter this before importing Ray."""
    # Ray's sockets live in here, and a socket's path may not pass 107 bytes: TMPDIR could be too long.
    with tempfile.TemporaryDirectory(prefix="omnigrpo-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update({**FRUGAL, **FULL_PRIORITY, **os.environ, **NO_TELEMETRY, "RAY_AUTH_MODE": "token"})
        os.environ.update(RAY_TMPDIR=folder, RAY_ADDRESS="auto", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
        os.environ.update(writable_caches(Path(folder)))
        _raise_limits()
        # Without this file in its home, a head asks cloud metadata addresses where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            _patch_dashboard(home=folder)
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            end_descendants()


def _raise_limits() -> None:
    """Raise the soft limits of open files, which Docker sets to 1,024, and of the memory that RDMA locks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def _patch_dashboard(home: str) -> None:
    """Give the dashboard its own HOME, and start two of its ten modules. Ray has no setting for either."""
    from ray._private import ray_constants, services

    start = services.start_ray_process

    def start_adjusted(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=JobHead,NodeHead"]
            options["env_updates"] = {**(options.get("env_updates") or {}), "HOME": home}
        return start(command, process_type, *args, **options)

    services.start_ray_process = start_adjusted


def start_node(settings: NodeSettings) -> Any:
    """Start a node, with retries: a raylet's agents get only seconds, which a busy node can miss."""
    attempts = 0
    while True:
        try:
            return _start(settings)
        except Exception as error:
            if "timed out during startup" not in str(error):  # Ray has no class for it
                raise
            if (attempts := attempts + 1) == START_ATTEMPTS:
                error.add_note(log_tail("raylet"))
                raise
            print(f"Ray did not start. Trying again.\n{log_tail('raylet')}", file=sys.stderr)
            end_descendants()


def _start(settings: NodeSettings) -> Any:
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    head = settings.head
    host = settings.host or services.get_node_ip_address(head)
    os.environ.update({**address_environment(host), **os.environ})
    parameters = RayParams(
        node_ip_address=host,
        gcs_address=head,
        gcs_server_port=None if head else settings.port,
        num_cpus=max(FEWEST_CPUS, len(os.sched_getaffinity(0))),
        num_gpus=settings.gpus,
        resources=node_resources(),
        temp_dir=f"{os.environ['RAY_TMPDIR']}/ray",  # else a worker takes the head's path
        include_dashboard=True,
        dashboard_host=settings.jobs_host or host,
        dashboard_port=settings.jobs_port,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
    )
    kind = Node if settings.jobs_port else NodeWithoutDashboard
    node = kind(parameters, head=not head, shutdown_at_exit=False)  # its processes die with ours
    utils.write_ray_address(node.gcs_address)  # programs on this node find their cluster by it
    return node


def joined_hosts(node: Any) -> list[str]:
    nodes = node.get_gcs_client().get_all_node_info().values()
    return sorted(info.node_manager_address for info in nodes if info.state == info.ALIVE)


def log_tail(process: str) -> str:
    """Return the end of a Ray process's logs, which are deleted with the node's folder."""
    logs = sorted(Path(os.environ["RAY_TMPDIR"]).glob(f"ray/session_latest/logs/{process}.*"))
    return "\n".join(line for log in logs for line in log.read_text(errors="replace").splitlines()[-10:])
