"""Keeps the sampler's routes in Ray's object store until a rank packs them. A step can have gigabytes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ray
from numpy import ndarray

from omnigrpo.core.groups import Completion


class _StoredGroup:
    """Travels as a reference, which a rank fetches once for all of the group's completions."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    @cached_property
    def arrays(self) -> list[ndarray]:
        return ray.get(self._reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoredGroup, (self._reference,)


@dataclass(frozen=True)
class StoredRoutes:
    """Stands for one completion's `routed_experts`, which `numpy.asarray` fetches."""

    group: _StoredGroup
    index: int
    tokens: int

    def __len__(self) -> int:
        return self.tokens

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> ndarray:
        return self.group.arrays[self.index].__array__(dtype, copy=copy)


def share_routes(completions: tuple[Completion, ...]) -> tuple[Completion, ...]:
    """Store one group's routes, if it has any, so that the driver never copies them."""
    if completions[0].routed_experts is None:
        return completions
    group = _StoredGroup(ray.put([it.routed_experts for it in completions]))
    routes: list[Any] = [StoredRoutes(group, n, len(it.token_ids)) for n, it in enumerate(completions)]
    return tuple(replace(it, routed_experts=own) for it, own in zip(completions, routes, strict=True))
