"""The program that is the embedded Ray cluster. `local_ray` starts it."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

HOST = "127.0.0.1"
# Ray's CPUs only count reservations. With too few, a stage's actors would wait for each other forever.
FEWEST_CPUS = 16


def main(folder: Path, jobs_port: int) -> None:
    _patch_process_start(user_home=str(Path.home()))
    # Without this file in its home, a head asks cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)
    parameters = RayParams(
        node_ip_address=HOST,
        num_cpus=max(FEWEST_CPUS, len(os.sched_getaffinity(0))),
        include_dashboard=True,
        dashboard_host=HOST,
        dashboard_port=jobs_port,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
    )
    node = Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False)
    # Jobs find their cluster by this file, and by guessing among the machine's clusters without it.
    write_ray_address(node.gcs_address)
    (folder / ".address").write_text(node.gcs_address)
    (folder / ".address").replace(folder / "address")
    signal.pause()


def _patch_process_start(user_home: str) -> None:
    """Ray has no setting for either of these.

    Its dashboard runs ten processes, of which the Jobs API needs two. And workers need the
    user's home back, for the hub's cache and for credentials.
    """
    start = services.start_ray_process

    def start_adjusted(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=JobHead,NodeHead"]
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            options["env_updates"] = {**(options.get("env_updates") or {}), "HOME": user_home}
        return start(command, process_type, *args, **options)

    services.start_ray_process = start_adjusted


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
