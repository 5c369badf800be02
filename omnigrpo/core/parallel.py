"""Balances work over bins, and maps a function over an executor with bounded memory."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

# A function like `map`: lazy, and in order. The functions and items passed to it must be picklable.
type ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def share_out(costs: Sequence[int], bins: int) -> list[int]:
    """Assign each cost a bin, greedily: the largest first, each to the bin that holds least so far."""
    loads = [(0, index) for index in range(bins)]
    owners = [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


def bounded_map(submit: Callable[[Callable[[Any], Any], Any], Future[Any]], window: int) -> ParallelMap:
    """Return a `map` over an executor that reads at most `window` items ahead, so memory stays flat."""

    def run(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(submit(function, item))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    return run
