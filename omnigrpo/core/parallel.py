"""Spreads work: evenly over bins, or over whatever pool the caller has."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

# Like `map`: lazy, and in order. The functions and items that it is given can be pickled.
type ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def share_out(costs: Sequence[int], bins: int) -> list[int]:
    """A bin for each cost: the largest first, each into the bin that holds least so far."""
    loads = [(0, index) for index in range(bins)]
    owners = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


def bounded_map(submit: Callable[[Callable[[Any], Any], Any], Future[Any]], window: int) -> ParallelMap:
    """A map over an executor's `submit` that reads at most `window` items ahead, so memory stays flat."""

    def run(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(submit(function, item))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    return run
