"""More nodes for the tests' Ray cluster: real raylets on this machine, with pretend GPUs and domains."""

import time
from contextlib import contextmanager

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from omnigrpo.infra.host.environment import environment
from omnigrpo.infra.ray.start import FRUGAL


def alive():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


@contextmanager
def added_nodes(**described):
    """Each keyword is a name, and the arguments of `ray start` for that node. Yields nodes by name."""
    nodes = {}
    try:
        for name, arguments in described.items():
            nodes[name] = _start(**arguments)
        wait_until(lambda: {node.node_id for node in nodes.values()} <= alive())
        yield nodes
    finally:
        for node in nodes.values():
            # Gracefully, so that Ray need not wait for missed heartbeats.
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        wait_until(lambda: not {node.node_id for node in nodes.values()} & alive())


def kill_node(node):
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


def _start(visible_gpus=None, **arguments):
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=ray.get_runtime_context().gcs_address,
        object_store_memory=80 * 2**20,
        include_log_monitor=False,
        dashboard_agent_listen_port=0,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **arguments,
    )
    every_gpu = ",".join(map(str, range(arguments.get("num_gpus", 0))))
    with environment(FRUGAL | {"CUDA_VISIBLE_DEVICES": visible_gpus or every_gpu}):
        return Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
