"""A trainer that starts from a checkpoint and saves to one. Collective, like the trainer."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, finish_checkpoint
from omnigrpo.core.checkpoints.tensor_map import Region, cut
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.models.megatron.policy import Distribution
from omnigrpo.core.models.megatron.shards import gather_objects
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.saves import OPTIMIZER_FOLDER
from omnigrpo.core.training.trainer import Trainer


class CheckpointTrainer(Trainer):
    def __init__(self, start: Checkpoint, settings: TrainSettings, distribution: Distribution) -> None:
        super().__init__(
            start.family, settings, lambda s: s.load(TorchDistReader(start.folder)), distribution
        )
        self._start = start

    def save(self, folder: Path) -> None:
        _write_together(self._weight_regions(), folder)
        _write_together(self.optimizer.state_regions(), folder / OPTIMIZER_FOLDER)
        if dist.get_rank() == 0:
            self.optimizer.save_counters(folder / OPTIMIZER_FOLDER)
            finish_checkpoint(folder, self._start.metadata_folder, self._start.source_tensors)
        dist.barrier()

    def resume(self, folder: Path) -> None:
        """Take up a save of the same run, from any parallel layout."""
        self.shards.load(TorchDistReader(folder))
        self.optimizer.load(folder / OPTIMIZER_FOLDER)

    def _weight_regions(self) -> Iterator[tuple[Region, Tensor]]:
        """Trained tensors from the model. The rest are copied from the start, so they keep every bit."""
        unchanged = [
            tensor for tensor in self._start.tensors if tensor.part in ("unused", *self.settings.freeze)
        ]
        unchanged_keys = {region.key for tensor in unchanged for region in tensor.regions}
        for shard in self.shards.shards:
            if shard.is_main and shard.regions[0].key not in unchanged_keys:
                yield from cut(shard.tensor.detach(), shard.regions)
        reader = TorchDistReader(self._start.folder)
        for tensor in unchanged[dist.get_rank() :: dist.get_world_size()]:
            yield from ((region, reader.read(region)) for region in tensor.regions)


def start_trainer(recipe: Recipe, checkpoint: Path) -> CheckpointTrainer:
    """A trainer whose logprobs mean what the recipe's sampler reports."""
    start, distribution = Checkpoint(checkpoint), Distribution()
    if recipe.generation.logprobs == "processed":
        banned = Processor(start.metadata_folder, recipe.model).banned_token_ids
        distribution = Distribution(recipe.generation.temperature, banned)
    return CheckpointTrainer(start, recipe.train, distribution)


def _write_together(regions: Iterable[tuple[Region, Tensor]], folder: Path) -> None:
    indexes = gather_objects(write_regions(regions, folder, dist.get_rank()))
    if dist.get_rank() == 0:
        write_index(indexes, folder)
