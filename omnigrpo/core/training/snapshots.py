"""A trainer's weights and optimizer, to and from a checkpoint folder. Collective, like the trainer."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import Checkpoint, finish_checkpoint
from omnigrpo.core.checkpoints.tensor_map import Region, cut
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader, write_index, write_regions
from omnigrpo.core.models.megatron.shards import gather_objects
from omnigrpo.core.training.trainer import Trainer

OPTIMIZER_FOLDER = "optimizer"  # inside the checkpoint, which is whole without it


def save_snapshot(trainer: Trainer, start: Checkpoint, folder: Path) -> None:
    _write_together(_weight_regions(trainer, start), folder)
    _write_together(trainer.optimizer.state_regions(), folder / OPTIMIZER_FOLDER)
    if dist.get_rank() == 0:
        trainer.optimizer.save_counters(folder / OPTIMIZER_FOLDER)
        finish_checkpoint(folder, start.metadata_folder, start.source_tensors)
    dist.barrier()


def load_snapshot(trainer: Trainer, folder: Path) -> None:
    trainer.shards.load(TorchDistReader(folder))
    trainer.optimizer.load(folder / OPTIMIZER_FOLDER)


def _weight_regions(trainer: Trainer, start: Checkpoint) -> Iterator[tuple[Region, Tensor]]:
    """Trained tensors from the model. The rest are copied from the start, so they keep every bit."""
    unchanged = [tensor for tensor in start.tensors if tensor.part in ("unused", *trainer.settings.freeze)]
    unchanged_keys = {region.key for tensor in unchanged for region in tensor.regions}
    for shard in trainer.shards.shards:
        if shard.is_main and shard.regions[0].key not in unchanged_keys:
            yield from cut(shard.tensor.detach(), shard.regions)
    reader = TorchDistReader(start.folder)
    for tensor in unchanged[dist.get_rank() :: dist.get_world_size()]:
        yield from ((region, reader.read(region)) for region in tensor.regions)


def _write_together(regions: Iterable[tuple[Region, Tensor]], folder: Path) -> None:
    indexes = gather_objects(write_regions(regions, folder, dist.get_rank()))
    if dist.get_rank() == 0:
        write_index(indexes, folder)
