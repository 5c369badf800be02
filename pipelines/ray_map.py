"""Gives the library a `map` whose calls run as Ray tasks."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from omnigrpo.core.parallel import ParallelMap, bounded_map


def ray_map(window: int, **options: Any) -> ParallelMap:
    """Return a `map` that has at most `window` tasks under way, each with these options of Ray's."""
    call = ray.remote(_call).options(**options)

    def submit(function: Callable[[Any], Any], item: Any) -> Future[Any]:
        return call.remote(function, item).future()

    return bounded_map(submit, window)


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)
