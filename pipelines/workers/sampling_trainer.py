"""The trainer's own actors as an engine, where rollouts come from the weights that they hold."""

from collections.abc import Sequence

import ray

from omnigrpo.core.groups import Group
from omnigrpo.core.hub.tensors import NamedTensors
from omnigrpo.core.rollouts.engine import Request, Sampling, as_groups
from omnigrpo.pipelines.workers.engine import lightened
from omnigrpo.pipelines.workers.trainer import TrainerWorkers
from omnigrpo.pipelines.workers.worker_group import results


class SamplingTrainer:
    shares_weights = True

    def __init__(self, trainer: TrainerWorkers) -> None:
        self._trainer, self._version = trainer, 0
        self.hosts_by_replica = [trainer.hosts]

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        shipped = ray.put(lightened(requests, "megatron"))
        return as_groups(
            requests, results(self._trainer.start_on_all("complete", shipped, sampling)), self._version
        )

    def refit(self, tensors: NamedTensors, version: int) -> None:
        self._version = version

    def sleep(self) -> None:
        """The engine holds nothing between calls."""

    def wake(self) -> None:
        """Generating takes what it needs."""
