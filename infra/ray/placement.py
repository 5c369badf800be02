"""Reserves a recipe's nodes on a Ray cluster, and places each actor on them."""

import math
import os
import socket
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.placement import Instance, Layout, Node, NoRoomError, Place, lay_out
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.demand import Demand
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.ray.topology import DOMAIN_PREFIX, RANK, labelled_domain, node_resources

_SHOWN_NODES = 32
_ANSWER_SECONDS = 180  # enough for a worker's first start from a cold shared file system
_GRANT_SECONDS = 10  # for Ray to grant nodes that looked free a moment ago
_POLL_SECONDS = 1


@dataclass(frozen=True)
class ActorPlacement:
    place: Place
    options: dict[str, Any]  # for `ray.remote(...).options`


@dataclass(frozen=True)
class _Share:
    """The GPUs and cores that a reservation holds on one node."""

    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them; fewer than our devices where ranks share them
    cores: int


@dataclass(frozen=True)
class Reservation:
    layout: Layout
    _shares: Mapping[Node, _Share]

    def placements(
        self, instance: Instance, busy_together: Sequence[Instance], **settings: str
    ) -> list[ActorPlacement]:
        """Return the placement of each rank of `instance`, with `settings` as more variables.

        The processes of `busy_together` run at the same time, so they divide each node's cores.
        """
        busy = Counter(place.node for other in busy_together for place in other.places)
        placements = []
        for rank, place in enumerate(instance.places):
            share = self._shares[place.node]
            # NCCL and vLLM's own all-reduce use NVLink only between GPUs that a process can see.
            beside = [other.device for other in instance.places if other.node == place.node]
            gpus = list(islice(cycle(share.gpus), self.layout.devices[place.node]))
            variables = {
                "CUDA_VISIBLE_DEVICES": ",".join(gpus[device] for device in beside if gpus),
                "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
                "LOCAL_RANK": str(sum(other.node == place.node for other in instance.places[:rank])),
                "OMP_NUM_THREADS": str(max(share.cores // busy[place.node], 1)),
            } | ({} if instance.nvls else {"NCCL_NVLS_ENABLE": "0"})
            if len(share.gpus) < len(gpus):
                variables |= _on_a_shared_gpu(gpus[place.device])
            # The placement group holds the devices and the actors ask for none, so colocated ones share them.
            # Inside the group, an actor whose node died while it started would stay pending for ever.
            options = on_node(place.node.id) | {"runtime_env": {"env_vars": variables | settings}}
            placements.append(ActorPlacement(place, options))
        return placements


@contextmanager
def reserve(recipe: Recipe) -> Iterator[Reservation]:
    """Reserve all of the recipe's nodes or none, waiting at most `cluster.wait_seconds`."""
    demand, survey = Demand(recipe), ClusterSurvey(recipe.cluster)
    deadline = time.monotonic() + recipe.cluster.wait_seconds
    while True:
        try:
            layout = lay_out(recipe, survey.nodes())
        except NoRoomError as error:
            obstacle = str(error)
        else:
            with _group(demand, list(layout.devices)) as group:
                if group.wait(_GRANT_SECONDS):
                    _warn_if_unconstrained(recipe, layout)
                    yield Reservation(layout, _query_shares(group, layout, survey))
                    return
            obstacle = "Ray did not grant the nodes that looked free"
        if time.monotonic() >= deadline:
            raise UserError(_refusal(demand, obstacle, survey))
        # Ask for any nodes of that size, so that the request joins Ray's queue and an autoscaler sees it.
        with _group(demand) as group:
            group.wait(max(deadline - time.monotonic(), _POLL_SECONDS))
        time.sleep(_POLL_SECONDS)


@contextmanager
def reserve_evaluator(recipe: Recipe) -> Iterator[list[ActorPlacement]]:
    """Place evaluation's replica on this job's own GPUs, or reserve the nodes that it spans."""
    if not ray.is_initialized():
        ray.init()
    size = recipe.generation.replica_size
    if recipe.evaluation_nodes == 1:
        yield _local_placements(size)
        return
    # It is placed as a trainer would be that had the replica's layout, and nothing beside it.
    alone = {
        "cluster.nodes": recipe.evaluation_nodes,
        "cluster.cpu_ranks": size,
        "cluster.segment_size": None,
        "train.parallel": recipe.generation.parallel,
        "generation": GenerationSettings(engine="megatron"),
    }
    with reserve(changed(recipe, alone)) as reservation:
        ranks = replace(reservation.layout.trainer, places=reservation.layout.trainer.places[:size])
        yield reservation.placements(ranks, [ranks])


def _local_placements(count: int) -> list[ActorPlacement]:
    """Return placements for `count` ranks on this job's own node, on the GPUs that the job holds."""
    node = Node(ray.get_runtime_context().get_node_id(), socket.gethostname(), count)
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    instance = Instance(tuple(Place(node, device) for device in range(count)), count)
    share = _Share(gpus, len(os.sched_getaffinity(0)))
    return Reservation(Layout({node: count}, instance, ()), {node: share}).placements(instance, [instance])


def on_node(node_id: str) -> dict[str, Any]:
    """Return Ray's options for a task or actor that must run on this node, and reserves nothing."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


class ClusterSurvey:
    def __init__(self, cluster: ClusterSettings) -> None:
        self._cluster = cluster
        self._alive: dict[str, dict[str, Any]] = {}
        self._free: dict[str, dict[str, float]] = {}
        self._discovered: dict[str, dict[str, float]] = {}

    def nodes(self) -> list[Node]:
        """Return the living nodes, with the devices that are free now."""
        self._alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        if self._cluster.gpus_per_node and (self._cluster.nodes > 1 or self._cluster.strict_topology):
            self._discover()
        self._free = available_resources_per_node()
        return [self._node(node_id) for node_id in self._alive]

    def cpus(self, node: Node) -> int:
        return int(self._alive[node.id]["Resources"]["CPU"])

    def free_lines(self) -> list[str]:
        """Describe each node's free resources as of the last `nodes` call, the emptiest first."""
        nodes = sorted(map(self._node, self._alive), key=lambda node: (-node.devices, node.rank, node.name))
        rest = [f"and {len(nodes) - _SHOWN_NODES} more nodes"] if len(nodes) > _SHOWN_NODES else []
        return [self._free_line(node) for node in nodes[:_SHOWN_NODES]] + rest

    def answers(self, calls: Mapping[Any, str]) -> list[Any]:
        """Return the results of Ray tasks, which `calls` maps to their nodes' names, or time out."""
        _, silent = ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)
        if silent:
            names = ", ".join(calls[call] for call in silent)
            raise TimeoutError(f"Ray ran no task on {names} in {_ANSWER_SECONDS} s")
        return ray.get(list(calls))

    def _discover(self) -> None:
        """Query the topology of nodes that do not advertise it, such as KubeRay's or a team's own."""
        unknown = [
            node_id
            for node_id, node in self._alive.items()
            if node["Resources"].get("GPU") and RANK not in node["Resources"]
            if node_id not in self._discovered
        ]
        calls = {
            ray.remote(node_resources).options(**on_node(node_id)).remote(): self._name(node_id)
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


def _on_a_shared_gpu(gpu: str) -> dict[str, str]:
    """Return variables that make a rank pose as its own host: NCCL refuses two ranks on one GPU."""
    return {
        "CUDA_VISIBLE_DEVICES": gpu,
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": uuid.uuid4().hex,
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_MAX_NCHANNELS": "2",  # each takes buffers for every peer
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # else every rank starts a compiler for every core
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # autotuning would time the other ranks' work, for minutes
    }


@contextmanager
def _group(demand: Demand, nodes: Sequence[Node] = ()) -> Iterator[Any]:
    """Hold a placement group that has one bundle on each node, with a CPU for each device."""
    on_gpus = bool(demand.recipe.cluster.gpus_per_node)
    bundles = [{"CPU": count, "GPU": count * on_gpus} for count in demand.devices_by_node]
    pins = [{"ray.io/node-id": node.id} for node in nodes]
    group = placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=pins or None)
    try:
        yield group
    finally:
        remove_placement_group(group)


def _query_shares(group: Any, layout: Layout, survey: ClusterSurvey) -> dict[Node, _Share]:
    bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(len(layout.devices))]
    looks = [
        ray.remote(_own_gpus_and_cores)
        .options(scheduling_strategy=bundle, num_gpus=spec.get("GPU", 0))
        .remote()
        for bundle, spec in zip(bundles, group.bundle_specs, strict=True)
    ]
    found = survey.answers(dict(zip(looks, (node.name for node in layout.devices), strict=True)))
    return {
        node: _Share(gpus, min(cores, survey.cpus(node)))
        for node, (gpus, cores) in zip(layout.devices, found, strict=True)
    }


def _own_gpus_and_cores() -> tuple[list[str], int]:
    gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
    return gpus, len(os.sched_getaffinity(0))


def _warn_if_unconstrained(recipe: Recipe, layout: Layout) -> None:
    if recipe.cluster.segment_size and not any(node.domain for node in layout.devices):
        print(
            "No node reports its NVLink domain, so cluster.segment_size has no effect. "
            "cluster.strict_topology would refuse such nodes.",
            flush=True,
        )


def _refusal(demand: Demand, obstacle: str, survey: ClusterSurvey) -> str:
    cluster, devices = demand.recipe.cluster, demand.devices_by_node[0]
    each = f"{devices} GPUs and {devices} CPUs" if cluster.gpus_per_node else f"{devices} CPUs"
    return "\n".join(
        [
            f"The workers cannot be placed after {cluster.wait_seconds:g} s: {obstacle}.",
            f"Needed: {cluster.nodes} x ({each} on one node). Free:",
            *(f"  {line}" for line in survey.free_lines()),
            "Nothing stays reserved. Add nodes, raise cluster.wait_seconds to wait for other jobs, "
            "or ask for less in the recipe's cluster section.",
        ]
    )
