"""Finds this node's NVLink domain, and a topology rank that is close to its network neighbours'."""

import os
import re
import socket
import subprocess
import sys
import zlib
from collections.abc import Mapping

import psutil

# Ray resources, named as NeMo-RL names them, so that a cluster started by its script is understood.
DOMAIN_PREFIX, RANK = "nvlink_domain_", "topo_rank"
KUBERNETES_NODE = "OMNIGRPO_KUBERNETES_NODE"  # in a pod, the name of the node that it runs on

_DOMAIN_LABELS = ("nvidia.com/gpu.clique", "network.topology.nvidia.com/accelerator", "ray.io/gpu-domain")
_SWITCH_LABELS = (
    "network.topology.nvidia.com/leaf",
    "network.topology.nvidia.com/block",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-3",
)
_BLOCKS, _NODES_IN_BLOCK = 9_999, 10**10  # Ray holds quantities below 1e14


def node_resources() -> dict[str, float]:
    """Return the node's topology as Ray resources. The rank is never 0, which Ray would drop."""
    labels = _kubernetes_labels()
    resources = {RANK: float(1 + _rank(labels))}
    if domain := _fabric_domain() or labelled_domain(labels):
        resources[DOMAIN_PREFIX + domain] = 1.0
    return resources


def labelled_domain(labels: Mapping[str, str]) -> str | None:
    return next(filter(None, map(labels.get, _DOMAIN_LABELS)), None)


def address_environment(host: str) -> dict[str, str]:
    """Bind gloo and vLLM to `host`. By default they follow the hostname and the default route."""
    interfaces = psutil.net_if_addrs()
    own = [name for name in interfaces if any(found.address == host for found in interfaces[name])]
    return {"VLLM_HOST_IP": host} | ({"GLOO_SOCKET_IFNAME": own[0]} if own else {})


def _fabric_domain() -> str | None:
    """Return the multi-node NVLink domain from nvidia-smi, spelt as Kubernetes' clique label is."""
    try:
        report = subprocess.run(["nvidia-smi", "-q"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    fabric = re.search(r"^\s*Cluster ?UUID\s*:\s*([0-9a-fA-F-]{36})", report, re.MULTILINE)
    if not fabric or not fabric[1].strip("0-"):
        return None
    clique = re.search(r"^\s*Clique ?Id\s*:\s*(\d+)", report, re.MULTILINE)
    return f"{fabric[1]}.{clique[1]}" if clique else fabric[1]


def _rank(labels: Mapping[str, str]) -> int:
    *switches, slurm_node = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")
    if switches:
        return _number(switches[-1], _BLOCKS) * _NODES_IN_BLOCK + _number(slurm_node, _NODES_IN_BLOCK)
    if (in_allocation := os.environ.get("SLURM_NODEID", "")).isdecimal() and not slurm_node:
        return int(in_allocation)
    name = slurm_node or os.environ.get(KUBERNETES_NODE) or socket.gethostname()
    # These labels are opaque, so they keep a switch's nodes together but cannot order the switches.
    switch = next(filter(None, map(labels.get, _SWITCH_LABELS)), "")
    return zlib.crc32(switch.encode()) % _BLOCKS * _NODES_IN_BLOCK + _number(name, _NODES_IN_BLOCK)


def _number(name: str, limit: int) -> int:
    digits = "".join(re.findall(r"[0-9]", name))
    return (int(digits) if digits else zlib.crc32(name.encode())) % limit


def _kubernetes_labels() -> dict[str, str]:
    """Return the labels of this pod's node. That takes a service account that may `get` nodes."""
    if not (name := os.environ.get(KUBERNETES_NODE)):
        return {}
    from kubernetes import client, config

    try:
        settings = client.Configuration()
        config.load_incluster_config(settings)
        settings.retries = 0
        node = client.CoreV1Api(client.ApiClient(settings)).read_node(name, _request_timeout=5)
    except Exception as error:  # nvidia-smi still reports the domain
        print(f"The labels of node {name} cannot be read ({type(error).__name__}).", file=sys.stderr)
        return {}
    return (node.metadata.labels if node.metadata else None) or {}
