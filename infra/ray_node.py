"""Runs one node of a Ray cluster in the foreground: `python -m omnigrpo.infra.ray_node --help`.

Without --join it is the head. It needs RAY_AUTH_TOKEN, and leaves no process or file behind.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import write_whole
from omnigrpo.infra.host.environment import LOOPBACK_ONLY
from omnigrpo.infra.host.processes import exists_on_nfs
from omnigrpo.infra.ray.start import NodeSettings, joined_hosts, log_tail, private_ray, start_node

POLL_SECONDS = 0.25


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m omnigrpo.infra.ray_node", description=__doc__)
    add = parser.add_argument
    add("--host", help="this node's IP address (default: the one that leads to the head, or outwards)")
    add("--gpus", type=int, help="GPUs to offer (default: those it sees)")
    add("--address-file", type=Path, help="the head writes HOST:PORT here, and removes it when it ends")
    add("--join", metavar="HOST:PORT|FILE", help="be a worker; given the head's file, run while that exists")
    add("--wait-seconds", type=float, default=180, help="to wait for the head's file, or for --nodes")
    add("--port", type=int, default=0, help="the head's port (default: a free one)")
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
    settings = NodeSettings(
        head, options.host, options.gpus, options.port, options.jobs_host, options.jobs_port
    )
    with private_ray(), _announced(node := start_node(settings), options.address_file):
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
        raise UserError(f"Ray's {process} died on {node.node_ip_address}.\n{log_tail(process)}")


def _exit_once(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second signal would cut the cleanup short
    sys.exit(128 + number)


@contextlib.contextmanager
def _announced(node: Any, file: Path | None) -> Iterator[None]:
    if file is None:
        yield
        return
    write_whole(file, node.gcs_address)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def _await_text(file: Path, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while not exists_on_nfs(file):
        if time.monotonic() > deadline:
            raise UserError(f"No Ray head wrote {file} in {seconds:.0f} s. Is that folder on shared storage?")
        time.sleep(POLL_SECONDS)
    return file.read_text()


def _start_command(node: Any, options: argparse.Namespace) -> subprocess.Popen[bytes]:
    from ray._private.utils import set_kill_on_parent_death_linux

    deadline = time.monotonic() + options.wait_seconds
    while len(hosts := joined_hosts(node)) < options.nodes:
        if time.monotonic() > deadline:
            raise UserError(
                f"After {options.wait_seconds:.0f} s, only {', '.join(hosts)} of {options.nodes} nodes have "
                f"joined {node.gcs_address}. Check that the others reach it, or raise cluster.wait_seconds."
            )
        time.sleep(POLL_SECONDS)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(options.command, env=environment, preexec_fn=set_kill_on_parent_death_linux)


if __name__ == "__main__":
    try:
        sys.exit(main(parse(sys.argv[1:])))
    except UserError as error:
        sys.exit(str(error))
