"""Places trainer ranks and engine replicas on nodes, with neighbours in one NVLink domain, and draws them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.demand import Demand, placement_problems
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

type Device = dict[str, int]  # what runs on one GPU: a rank with its place in each group, and a replica

_MAX_NODES_DRAWN = 8
_MAX_COLUMNS = 16
_LABELS = {"rank": "trainer rank", "replica": "replica"}


class NoRoomError(Exception):
    """These nodes cannot hold the run. Other nodes may, or the same ones later."""


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    devices: int  # free GPUs that each have a CPU, or free CPUs for a run without GPUs
    domain: str | None = None  # the NVLink domain, where it reaches beyond the node
    rank: float = math.inf  # nodes that are close in the network have close ranks


@dataclass(frozen=True)
class Place:
    node: Node
    device: int  # its index among the devices that the run takes on that node


@dataclass(frozen=True)
class Instance:
    """One torch.distributed world: the trainer, or a replica of the engine."""

    places: tuple[Place, ...]  # by rank
    span: int  # this many neighbouring ranks exchange activations in every layer

    @property
    def nvls(self) -> bool:
        """Whether each span sits in one NVLink domain, as reductions in the switch (NVLS) need."""
        return all(
            len({place.node.domain or place.node.id for place in span}) == 1
            for span in batched(self.places, self.span)
        )


@dataclass(frozen=True)
class Layout:
    devices: dict[Node, int]  # how many the run takes on each of its nodes, in rank order
    trainer: Instance
    replicas: tuple[Instance, ...]  # none where the trainer samples from its own weights

    def describe(self) -> list[str]:
        """Return a line for each node, with the ranks and replicas on it."""
        lines = []
        for node in self.devices:
            ranks = [rank for rank, place in enumerate(self.trainer.places) if place.node == node]
            replicas = [n for n, own in enumerate(self.replicas) if any(p.node == node for p in own.places)]
            where = f"node {node.id[:8]}" + (f", NVLink domain {node.domain}" if node.domain else "")
            engine = f"engine replicas {replicas}" if self.replicas else "which also sample"
            lines.append(f"{node.name}, {where}: trainer ranks {ranks}, {engine}")
        return lines


def lay_out(recipe: Recipe, nodes: Sequence[Node] | None = None) -> Layout:
    """Place the run on the best of `nodes` or, for None, on nodes as the recipe describes them."""
    if problems := placement_problems(recipe):
        raise UserError(" ".join(problems))
    demand = Demand(recipe)
    chosen = _choose(demand, _described_nodes(demand) if nodes is None else nodes)
    devices = dict(zip(chosen, demand.devices_by_node, strict=True))
    places = [Place(node, device) for node, count in devices.items() for device in range(count)]
    ranks = tuple(places[: recipe.trainer_ranks])
    replicas = (Instance(own, demand.replica_span) for own in _replica_places(demand, places))
    return Layout(devices, Instance(ranks, demand.trainer_span), tuple(replicas))


def in_topology_order(nodes: Iterable[Node]) -> list[list[Node]]:
    """Group nodes by NVLink domain, in order of network rank. A node without a domain stands alone."""
    domains = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (node.rank, node.name, node.id)):
        domains[node.domain or node.id].append(node)
    return list(domains.values())


def take_nodes(nodes: Sequence[Node], count: int, segment: int, strict: bool) -> list[Node]:
    """Pick `count` nodes, in segments that each lie in one domain. `strict` allows no broken segment."""
    domains = in_topology_order(node for node in nodes if node.domain or not strict)
    if roomy := next((domain for domain in domains if len(domain) >= count), None):
        return roomy[:count]
    runs = [run for domain in domains for run in batched(domain, segment)]
    whole = [node for run in runs if len(run) == segment for node in run]
    broken = [node for run in runs if len(run) < segment for node in run]
    if strict and len(whole) < count:
        raise NoRoomError(
            f"{len(whole) // segment} of the {count // segment} segments of {segment} nodes "
            "fit inside an NVLink domain"
        )
    return (whole + broken)[:count]


def _choose(demand: Demand, nodes: Sequence[Node]) -> list[Node]:
    """Choose training's nodes, then generation's. The side with the longer segments picks first."""
    cluster, per_node = demand.recipe.cluster, demand.devices_by_node[0]
    usable = _usable(demand, nodes)
    strict = bool(cluster.segment_size) and any(node.domain for node in nodes)
    for_ranks = cluster.segment_size or math.ceil(demand.trainer_span / per_node)
    for_replicas = math.ceil(demand.replica_span / per_node)
    requests = {
        "training": (demand.trainer_nodes, for_ranks, strict),
        "generation": (cluster.nodes - demand.trainer_nodes, for_replicas, strict and for_replicas > 1),
    }
    taken = {}
    for side in sorted(requests, key=lambda side: -requests[side][1]):
        taken[side] = take_nodes(usable, *requests[side])
        usable = [node for node in usable if node not in taken[side]]
    return taken["training"] + taken["generation"]


def _usable(demand: Demand, nodes: Sequence[Node]) -> list[Node]:
    cluster = demand.recipe.cluster
    roomy = [node for node in nodes if node.devices >= demand.devices_by_node[0]]
    if len(roomy) < cluster.nodes:
        raise NoRoomError(f"{len(roomy)} of the {cluster.nodes} nodes have enough free devices")
    usable = [node for node in roomy if node.domain or not cluster.strict_topology]
    if len(usable) < cluster.nodes:
        raise NoRoomError(
            f"cluster.strict_topology is on, and {len(usable)} of the {cluster.nodes} nodes "
            "have a known NVLink domain"
        )
    return usable


def _replica_places(demand: Demand, places: Sequence[Place]) -> list[tuple[Place, ...]]:
    recipe, size = demand.recipe, demand.recipe.generation.replica_size
    if recipe.generation.shares_weights:
        return []
    if not recipe.generation.colocated:
        return list(batched(places[recipe.trainer_ranks :], size))
    if recipe.cluster.gpus_per_node:
        return list(batched(places, size))
    # Processes share a node's cores, so colocated replicas need not match the ranks in number.
    count = recipe.generation.replicas
    return [(places[index * len(places) // count],) * size for index in range(count)]


def _described_nodes(demand: Demand) -> list[Node]:
    cluster = demand.recipe.cluster
    domain = "pretend" if cluster.segment_size or cluster.strict_topology else None
    return [
        Node(f"node{index}", f"node{index}", demand.devices_by_node[0], domain, index)
        for index in range(cluster.nodes)
    ]


def devices_by_node(recipe: Recipe, layout: Layout) -> dict[str, list[Device]]:
    nodes: dict[str, dict[int, Device]] = defaultdict(lambda: defaultdict(dict))
    for rank, place in enumerate(layout.trainer.places):
        nodes[place.node.name][place.device] |= _coordinates(
            rank, recipe.train.parallel, recipe.trainer_ranks
        )
    for index, replica in enumerate(layout.replicas):
        for place in replica.places:
            nodes[place.node.name][place.device]["replica"] = index
    return {name: [devices[index] for index in sorted(devices)] for name, devices in nodes.items()}


def draw(nodes: dict[str, list[Device]]) -> list[str]:
    """Draw the placement as text: a column for each device, and a line for each parallelism in use."""
    everything = [device for devices in nodes.values() for device in devices]
    keys = [
        key
        for key in ("rank", "tp", "cp", "ep", "pp", "dp", "replica")
        if key in _LABELS or any(device.get(key) for device in everything)
    ]
    lines = []
    for name, devices in list(nodes.items())[:_MAX_NODES_DRAWN]:
        for columns in batched(devices, _MAX_COLUMNS):
            shown = [key for key in keys if any(key in device for device in columns)]
            for key in shown:
                cells = "".join(f"{device.get(key, '.'):>4}" for device in columns)
                lines.append(f"{name if key == shown[0] else '':<8}{_LABELS.get(key, '  ' + key):<13}{cells}")
    return lines + (
        [f"and {len(nodes) - _MAX_NODES_DRAWN} more nodes"] if len(nodes) > _MAX_NODES_DRAWN else []
    )


def _coordinates(rank: int, parallel: ParallelSettings, ranks: int) -> Device:
    """Return a rank's index in each group, in Megatron's order: tp, cp, dp, pp; for experts, ep first."""
    per_stage, sharing = ranks // parallel.pp, parallel.tp * parallel.cp
    return {
        "rank": rank,
        "tp": rank % parallel.tp,
        "cp": rank % sharing // parallel.tp,
        "ep": rank % parallel.ep,
        "pp": rank // per_stage,
        "dp": rank % per_stage // sharing,
    }
