"""Keeps the sampler's routes in Ray's object store until a rank packs them. A step can have gigabytes."""

from dataclasses import dataclass, replace
from typing import Any

import ray
from numpy import ndarray

from omnigrpo.core.groups import Completion
from omnigrpo.pipelines.workers.stored import Stored


@dataclass(frozen=True)
class StoredRoutes:
    """Stands for one completion's `routed_experts`, which `numpy.asarray` fetches."""

    group: Stored[list[ndarray]]  # fetched once for all of a group's completions
    index: int
    tokens: int

    def __len__(self) -> int:
        return self.tokens

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> ndarray:
        return self.group.value[self.index].__array__(dtype, copy=copy)


def share_routes(completions: tuple[Completion, ...]) -> tuple[Completion, ...]:
    """Store the routes of a group's completions, if any, so that the driver copies only the prompt's."""
    if completions[0].routed_experts is None:
        return completions
    group: Stored[list[ndarray]] = Stored(ray.put([it.routed_experts for it in completions]))
    routes: list[Any] = [StoredRoutes(group, n, len(it.token_ids)) for n, it in enumerate(completions)]
    return tuple(replace(it, routed_experts=own) for it, own in zip(completions, routes, strict=True))
