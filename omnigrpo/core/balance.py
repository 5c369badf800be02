"""Spreading work evenly."""

import heapq
from collections.abc import Sequence


def share_out(costs: Sequence[int], bins: int) -> list[int]:
    """A bin for each cost: the largest first, each into the bin that holds least so far."""
    loads = [(0, index) for index in range(bins)]
    owners = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners
