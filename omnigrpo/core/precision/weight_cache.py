"""Quantising each weight once for all the rows of an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.quantisers import Quantised

# The process's, not a thread's: autograd runs a GPU's backward pass on a thread of its own.
_caches: list[dict[Tensor, tuple[Quantised, Quantised]]] = []


@contextmanager
def unchanging_weights() -> Iterator[None]:
    """Quantised weights are kept only in here, so none goes stale or holds memory while generating."""
    _caches.append({})
    try:
        yield
    finally:
        _caches.pop()


def cast_weight(weight: Tensor, arithmetic: Arithmetic) -> tuple[Quantised, Quantised]:
    """The weight and its transpose."""
    cache = _caches[-1] if _caches else {}
    if weight not in cache:
        cache[weight] = arithmetic.cast_both(weight.detach(), "weight")
    return cache[weight]
