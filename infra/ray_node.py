"""One node of a Ray cluster, in the foreground: `python -m omnigrpo.infra.ray_node --help`.

Without --join it is the head. It needs RAY_AUTH_TOKEN, and leaves no process or file behind.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from omnigrpo.core.errors import UserError
from omnigrpo.infra.environment import LOOPBACK_ONLY, NO_TELEMETRY
from omnigrpo.infra.topology import address_environment, node_resources

# Ray's CPUs only count reservations. With too few, a stage's actors would wait for each other forever.
FEWEST_CPUS = 32
POLL_SECONDS = 0.25
START_ATTEMPTS = 3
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


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m omnigrpo.infra.ray_node", description=__doc__)
    add = parser.add_argument
    add("--host", help="this node's IP address (default: the one that leads to the head, or outwards)")
    add("--gpus", type=int, help="GPUs to offer (default: those it sees)")
    add("--address-file", type=Path, help="the head writes HOST:PORT here, and removes it when it ends")
    add("--join", metavar="HOST:PORT|FILE", help="be a worker; with the head's file, while that exists")
    add("--wait-seconds", type=float, default=180, help="for the head's file, or for --nodes")
    add("--port", type=int, default=0, help="the head's (default: a free one)")
    add("--jobs-port", type=int, help="serve the Jobs API")
    add("--jobs-host", help="where the Jobs API listens (default: --host)")
    add("--nodes", type=int, default=1, help="how many must have joined, with the head, before the command")
    add("command", nargs="*", help="after `--`: run this on the cluster, then end with its exit code")
    return parser.parse_args(arguments)


def main(options: argparse.Namespace) -> int:
    if not os.environ.get("RAY_AUTH_TOKEN"):
        raise UserError("A Ray node runs whatever reaches its ports. Set RAY_AUTH_TOKEN to a secret.")
    signal.signal(signal.SIGTERM, _exit_once)
    head_file = Path(options.join) if options.join and "/" in options.join else None
    head = _await_text(head_file, options.wait_seconds) if head_file else options.join
    if options.host == "127.0.0.1":
        os.environ.update(LOOPBACK_ONLY)
    with _private_ray(), _announced(node := _start_patiently(options, head), options.address_file):
        command = _start_command(node, options) if options.command else None
        while not (dead := node.dead_processes()):
            if command and command.poll() is not None:
                return command.returncode if command.returncode >= 0 else 128 - command.returncode
            if head_file and not head_file.exists():
                return 0
            time.sleep(POLL_SECONDS)
        if head_file and not head_file.exists():
            return 0
        process = dead[0][0]
        raise UserError(f"Ray's {process} died on {node.node_ip_address}.\n{_last_words(process)}")


def _exit_once(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second would cut the cleaning up short
    sys.exit(128 + number)


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    """Ray reads these settings when it is imported."""
    # Ray's sockets live in here, and a socket's path may not pass 107 bytes: TMPDIR could be too long.
    with tempfile.TemporaryDirectory(prefix="omnigrpo-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update({**FRUGAL, **FULL_PRIORITY, **os.environ, **NO_TELEMETRY, "RAY_AUTH_MODE": "token"})
        os.environ.update(RAY_TMPDIR=folder, RAY_ADDRESS="auto", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
        # Without this file in its home, a head asks cloud metadata addresses where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            _patch_dashboard(home=folder)
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _end_descendants()


def _patch_dashboard(home: str) -> None:
    """It gets a home of its own, and starts two of its ten processes. Ray has no setting for either."""
    from ray._private import ray_constants, services

    start = services.start_ray_process

    def start_adjusted(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=JobHead,NodeHead"]
            options["env_updates"] = {**(options.get("env_updates") or {}), "HOME": home}
        return start(command, process_type, *args, **options)

    services.start_ray_process = start_adjusted


def _start_patiently(options: argparse.Namespace, head: str | None) -> Any:
    """A raylet gives its agents only seconds to start, which a busy node or a cold file system can miss."""
    for _ in range(START_ATTEMPTS - 1):
        try:
            return _start(options, head)
        except Exception as error:
            if "timed out during startup" not in str(error):  # Ray has no class for it
                raise
            print(f"Ray did not start. Trying again.\n{_last_words('raylet')}", file=sys.stderr)
            _end_descendants()
    return _start(options, head)


def _start(options: argparse.Namespace, head: str | None) -> Any:
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    host = options.host or services.get_node_ip_address(head)
    os.environ.update({**address_environment(host), **os.environ})
    parameters = RayParams(
        node_ip_address=host,
        gcs_address=head,
        gcs_server_port=None if head else options.port,
        num_cpus=max(FEWEST_CPUS, len(os.sched_getaffinity(0))),
        num_gpus=options.gpus,
        resources=node_resources(),
        temp_dir=f"{os.environ['RAY_TMPDIR']}/ray",  # else a worker takes the head's path
        include_dashboard=True,
        dashboard_host=options.jobs_host or host,
        dashboard_port=options.jobs_port,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
    )
    kind = Node if options.jobs_port else NodeWithoutDashboard
    node = kind(parameters, head=not head, shutdown_at_exit=False)  # its processes die with ours
    utils.write_ray_address(node.gcs_address)  # programs on this node find their cluster by it
    return node


@contextlib.contextmanager
def _announced(node: Any, file: Path | None) -> Iterator[None]:
    if file is None:
        yield
        return
    partial = file.with_name(f".{file.name}")
    partial.write_text(node.gcs_address)
    partial.replace(file)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def _await_text(file: Path, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while file not in file.parent.iterdir():  # NFS remembers for a minute that a name was missing
        if time.monotonic() > deadline:
            raise UserError(f"No Ray head wrote {file} in {seconds:.0f} s. Is that folder on shared storage?")
        time.sleep(POLL_SECONDS)
    return file.read_text()


def _start_command(node: Any, options: argparse.Namespace) -> subprocess.Popen[bytes]:
    from ray._private.utils import set_kill_on_parent_death_linux

    deadline = time.monotonic() + options.wait_seconds
    while len(hosts := _joined(node)) < options.nodes:
        if time.monotonic() > deadline:
            raise UserError(
                f"After {options.wait_seconds:.0f} s, only {', '.join(hosts)} of {options.nodes} nodes have "
                f"joined {node.gcs_address}. Check that the others reach it, or raise cluster.wait_seconds."
            )
        time.sleep(POLL_SECONDS)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(options.command, env=environment, preexec_fn=set_kill_on_parent_death_linux)


def _joined(node: Any) -> list[str]:
    nodes = node.get_gcs_client().get_all_node_info().values()
    return sorted(info.node_manager_address for info in nodes if info.state == info.ALIVE)


def _last_words(process: str) -> str:
    """Ray's logs go with the node's folder."""
    logs = sorted(Path(os.environ["RAY_TMPDIR"]).glob(f"ray/session_latest/logs/{process}.*"))
    return "\n".join(line for log in logs for line in log.read_text(errors="replace").splitlines()[-10:])


def _end_descendants() -> None:
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=10)


if __name__ == "__main__":
    try:
        sys.exit(main(parse(sys.argv[1:])))
    except UserError as error:
        sys.exit(str(error))
