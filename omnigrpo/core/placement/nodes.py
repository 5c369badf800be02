"""Choosing nodes so that neighbours share an NVLink domain."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched


class NoRoomError(Exception):
    """These nodes cannot hold the request. Others, or the same ones later, may."""


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    devices: int  # free for us: GPUs that each have a CPU, or CPUs for a run without GPUs
    domain: str | None = None  # the NVLink domain, where it reaches beyond the node
    rank: float = math.inf  # nodes that are close in the network have close ranks


def in_topology_order(nodes: Iterable[Node]) -> list[list[Node]]:
    """By domain: domains by their lowest rank, nodes by rank. A node without a domain stands alone."""
    domains = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (node.rank, node.name, node.id)):
        domains[node.domain or node.id].append(node)
    return list(domains.values())


def take_nodes(nodes: Sequence[Node], count: int, segment: int, insist: bool) -> list[Node]:
    """`count` nodes, in runs of `segment` that each lie in one domain: all the runs, if we `insist`."""
    domains = in_topology_order(node for node in nodes if node.domain or not insist)
    if roomy := next((domain for domain in domains if len(domain) >= count), None):
        return roomy[:count]
    runs = [run for domain in domains for run in batched(domain, segment)]
    whole = [node for run in runs if len(run) == segment for node in run]
    broken = [node for run in runs if len(run) < segment for node in run]
    if insist and len(whole) < count:
        raise NoRoomError(
            f"{len(whole) // segment} of the {count // segment} segments of {segment} nodes "
            "fit inside an NVLink domain"
        )
    return (whole + broken)[:count]
