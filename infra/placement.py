"""Reserving a place on the Ray cluster for each trainer rank."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings

WAIT_SECONDS = 180


@dataclass(frozen=True)
class Slot:
    """One rank's place."""

    node: str
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it
    cores: int  # of its whole node
    options: dict[str, Any]  # Ray's, for the actor that takes the slot

    @property
    def beside(self) -> dict[str, Any]:
        """Ray's options for an actor that shares the slot's node and reserves nothing."""
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=False)}


@contextmanager
def reserve_slots(cluster: ClusterSettings, wait_seconds: float = WAIT_SECONDS) -> Iterator[list[Slot]]:
    """In rank order: a node's slots are neighbours, so the innermost parallel groups stay inside it."""
    gpus = 1 if cluster.gpus_per_node else 0
    group = placement_group([{"CPU": 1, "GPU": gpus}] * cluster.world_size, strategy="PACK")
    try:
        if not group.wait(wait_seconds):
            free = ray.available_resources()
            raise UserError(
                f"Training needs {cluster.world_size} CPUs and {cluster.world_size * gpus} GPUs, and after "
                f"{wait_seconds:.0f} s the cluster has {free.get('CPU', 0):.0f} and {free.get('GPU', 0):.0f} "
                "free. Add nodes, wait for other jobs, or ask for less in the recipe's cluster section."
            )
        options = [
            {
                "num_cpus": 1,
                "num_gpus": gpus,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            }
            for index in range(cluster.world_size)
        ]
        found = ray.get([ray.remote(_look_around).options(**own).remote() for own in options])
        slots = [Slot(node, gpu, cores, own) for (node, gpu, cores), own in zip(found, options, strict=True)]
        yield sorted(slots, key=lambda slot: (slot.node, slot.gpu or ""))
    finally:
        remove_placement_group(group)


def device_environment(visible: Sequence[Slot], threads: int) -> dict[str, dict[str, str]]:
    """Ray's `runtime_env` for an actor that uses these slots' GPUs. CUDA reads it once, at any import."""
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(slot.gpu for slot in visible if slot.gpu is not None),
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        # Ray would allow a thread per reserved CPU, but trainer and engine take turns on all the cores.
        "OMP_NUM_THREADS": str(max(threads, 1)),
    }
    return {"env_vars": variables}


def _look_around() -> tuple[str, str | None, int]:
    gpu = next(map(str, ray.get_gpu_ids()), None)
    return ray.get_runtime_context().get_node_id(), gpu, len(os.sched_getaffinity(0))
