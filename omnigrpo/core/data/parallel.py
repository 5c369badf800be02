"""How preparation spreads its work without knowing who runs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

# Like `map`: lazy, and in order. The functions and items that it is given can be pickled.
type ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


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
