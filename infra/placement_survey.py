"""The nodes of a Ray cluster: where each sits, and what it has free."""

import math
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from omnigrpo.core.placement.nodes import Node
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.topology import DOMAIN_PREFIX, RANK, labelled_domain, node_resources

_SHOWN_NODES = 32
_ANSWER_SECONDS = 180  # a worker's first start, from a cold shared file system


class Survey:
    def __init__(self, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        self._alive: dict[str, dict[str, Any]] = {}
        self._free: dict[str, dict[str, float]] = {}
        self._discovered: dict[str, dict[str, float]] = {}

    def nodes(self) -> list[Node]:
        """As they are now."""
        self._alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        if self._cluster.gpus_per_node and (self._cluster.nodes > 1 or self._cluster.strict_topology):
            self._discover()
        self._free = available_resources_per_node()
        return [self._node(node_id) for node_id in self._alive]

    def cpus(self, node: Node) -> int:
        return int(self._alive[node.id]["Resources"]["CPU"])

    def free_lines(self) -> list[str]:
        """The emptiest nodes first, as `nodes` last found them."""
        nodes = sorted(map(self._node, self._alive), key=lambda node: (-node.devices, node.rank, node.name))
        rest = [f"and {len(nodes) - _SHOWN_NODES} more nodes"] if len(nodes) > _SHOWN_NODES else []
        return [self._free_line(node) for node in nodes[:_SHOWN_NODES]] + rest

    def answers(self, calls: Mapping[Any, str]) -> list[Any]:
        """The results of tasks, given with the names of their nodes."""
        _, silent = ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)
        if silent:
            names = ", ".join(calls[call] for call in silent)
            raise TimeoutError(f"Ray ran no task on {names} in {_ANSWER_SECONDS} s")
        return ray.get(list(calls))

    def _discover(self) -> None:
        """Ask the nodes that were started without our resources, as KubeRay's and a team's own are."""
        unknown = [
            node_id
            for node_id, node in self._alive.items()
            if node["Resources"].get("GPU") and RANK not in node["Resources"]
            if node_id not in self._discovered
        ]
        calls = {
            ray.remote(node_resources)
            .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))
            .remote(): self._name(node_id)
            for node_id in unknown
        }
        if calls:
            self._discovered.update(zip(unknown, self.answers(calls), strict=True))

    def _node(self, node_id: str) -> Node:
        node, free = self._alive[node_id], self._free.get(node_id, {})
        resources = [*node["Resources"].items(), *self._discovered.get(node_id, {}).items()]
        domains = (
            name.removeprefix(DOMAIN_PREFIX) for name, _ in resources if name.startswith(DOMAIN_PREFIX)
        )
        kinds = ("CPU", "GPU") if self._cluster.gpus_per_node else ("CPU",)
        return Node(
            node_id,
            self._name(node_id),
            devices=int(min(free.get(kind, 0) for kind in kinds)),
            domain=next(domains, None) or labelled_domain(node["Labels"]),
            rank=dict(resources).get(RANK, math.inf),
        )

    def _name(self, node_id: str) -> str:
        return "{NodeManagerHostname} ({NodeManagerAddress})".format_map(self._alive[node_id])

    def _free_line(self, node: Node) -> str:
        total, free = self._alive[node.id]["Resources"], self._free.get(node.id, {})
        amounts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("GPU", "CPU"))
        domain = f"NVLink domain {node.domain}" if node.domain else "no NVLink domain"
        return f"{node.name}: {', '.join(amounts)}, {domain}"
