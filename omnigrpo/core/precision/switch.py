"""Whether layers quantise now, and for how long a quantised weight stays good. Loads no torch.

The state is the process's, not a thread's: autograd runs a GPU's backward pass on a thread of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class _State:
    quantising: bool = True
    weights: dict[Any, Any] | None = None


_state = _State()


def is_quantising() -> bool:
    return _state.quantising


@contextmanager
def full_precision() -> Iterator[None]:
    """Forward passes use the weights as they are, whatever `train.precision` says."""
    before, _state.quantising = _state.quantising, False
    try:
        yield
    finally:
        _state.quantising = before


@contextmanager
def unchanging_weights() -> Iterator[None]:
    """Each weight is quantised only once in here. The copies are freed on leaving, so none goes stale."""
    before, _state.weights = _state.weights, {}
    try:
        yield
    finally:
        _state.weights = before


def quantised_once[W, Q](weight: W, quantise: Callable[[W], Q]) -> Q:
    if _state.weights is None:
        return quantise(weight)
    if weight not in _state.weights:
        _state.weights[weight] = quantise(weight)
    return _state.weights[weight]
