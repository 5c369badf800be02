"""Adds loading and saving to the trainer. Every method is collective, like the trainer's."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.checkpoint import OPTIMIZER_FOLDER, Checkpoint, LoraListing, finish_checkpoint
from omnigrpo.core.checkpoints.random_models import RandomCheckpoint, random_tensors
from omnigrpo.core.checkpoints.torch_dist import (
    DamagedChunkError,
    Index,
    TorchDistReader,
    write_index,
    write_regions,
)
from omnigrpo.core.devices import compute_device
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hub.tensors import Region, cut
from omnigrpo.core.model.policy import Distribution
from omnigrpo.core.model.process_groups import wait_for_ranks
from omnigrpo.core.model.shards import ModelShards, gather_objects
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.rollouts.engines.megatron.engine import MegatronEngine
from omnigrpo.core.training.checkpointing import DamagedSaveError
from omnigrpo.core.training.objectives import CrossEntropyObjective, GrpoObjective, Objective
from omnigrpo.core.training.trainer import Trainer

type Regions = Iterator[tuple[Region, Tensor]]


class CheckpointTrainer(Trainer):
    _saving: tuple[Path, Callable[[], dict[Path, Index]]]  # the call waits for this rank's files

    def __init__(
        self,
        start: Checkpoint,
        settings: TrainSettings,
        objective: Objective,
        distribution: Distribution,
        model: ModelSettings | None = None,
    ) -> None:
        """`model` says where `start` was converted from, for a LoRA save to name. A LoRA `start` goes on."""
        if start.lora and start.lora.settings != settings.lora:
            raise UserError(f"{start.folder} has other adapters than train.lora gives. Convert it first.")
        adapters = TorchDistReader(start.folder) if start.lora else None
        super().__init__(
            start.family, settings, objective, partial(_load, start.base), distribution, adapters
        )
        self._start, self._converted_from = start, model
        kept = () if settings.lora else ("unused", *settings.freeze)  # a LoRA save holds only adapters
        self._unchanged = [tensor for tensor in start.tensors if tensor.part in kept]
        self._writer = ThreadPoolExecutor(1)

    def save(self, folder: Path) -> None:
        """Begin a save of the present state. Training may go on before `finish_save`."""
        weights, state = self._trained_regions(), self.optimizer.state_regions()
        if self.settings.checkpoints.background:
            weights, state = _copied(weights), _copied(state)
        if dist.get_rank() == 0:
            self.optimizer.save_counters(folder / OPTIMIZER_FOLDER)
        parts: dict[Path, Regions] = {
            folder: chain(weights, self._unchanged_regions()),
            folder / OPTIMIZER_FOLDER: state,
        }
        write = partial(_write_parts, parts, dist.get_rank())
        if self.settings.checkpoints.background:
            self._saving = folder, self._writer.submit(write).result
        else:
            indexes = write()
            self._saving = folder, lambda: indexes
        wait_for_ranks()

    def finish_save(self) -> None:
        """Wait for every rank's files, and make them a checkpoint."""
        folder, written = self._saving
        own = written()
        wait_for_ranks()
        by_rank = gather_objects(own)
        if dist.get_rank() == 0:
            for part in by_rank[0]:
                write_index([indexes[part] for indexes in by_rank], part)
            start = self._start
            finish_checkpoint(folder, start.metadata_folder, start.source_tensors, lora=self._lora(folder))
        wait_for_ranks()
        dist.barrier()  # rank 0 may hold the store, so it must not exit while others still poll it

    def resume(self, folder: Path) -> None:
        """Load a save of the same run, from any parallel layout.

        A rank that reads a damaged chunk raises DamagedSaveError, and the trainer is then of no more use.
        """
        try:
            self.trained_shards.load(TorchDistReader(folder))
            self.optimizer.load(folder / OPTIMIZER_FOLDER)
        except DamagedChunkError as error:
            raise DamagedSaveError(str(error)) from error
        wait_for_ranks()

    def _lora(self, save: Path) -> LoraListing | None:
        if not self.settings.lora:
            return None
        base, model = os.path.relpath(self._start.base.folder.resolve(), save.resolve()), self._converted_from
        origin = {"model": model.source, "revision": model.revision} if model else {}
        listing = self._start.lora or LoraListing(settings=self.settings.lora, base=base, **origin)
        return listing.model_copy(update={"base": base})

    def _trained_regions(self) -> Regions:
        unchanged_keys = {region.key for tensor in self._unchanged for region in tensor.regions}
        for shard in self.trained_shards.shards:
            if shard.is_main and shard.regions[0].key not in unchanged_keys:
                yield from cut(shard.tensor.detach(), shard.regions)

    def _unchanged_regions(self) -> Regions:
        """Read the frozen and unused tensors from the starting checkpoint, so that they keep every bit."""
        if not self._unchanged:
            return
        reader = TorchDistReader(self._start.folder)
        for tensor in self._unchanged[dist.get_rank() :: dist.get_world_size()]:
            yield from ((region, reader.read(region)) for region in tensor.regions)


def _load(checkpoint: Checkpoint, shards: ModelShards) -> None:
    if isinstance(checkpoint, RandomCheckpoint):
        shards.load_hub_tensors(random_tensors(checkpoint.family, device=str(compute_device())))
    else:
        shards.load(TorchDistReader(checkpoint.folder))


def start_trainer(recipe: Recipe, checkpoint: Path | Checkpoint) -> CheckpointTrainer:
    """Start a GRPO trainer whose logprobs are of the same distribution as the recipe's sampler's."""
    start = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
    distribution = Distribution()
    if recipe.generation.logprobs == "processed":
        banned = Processor(start.metadata_folder, recipe.model).banned_token_ids
        distribution = Distribution(recipe.generation.temperature, banned)
    return CheckpointTrainer(start, recipe.train, GrpoObjective(recipe.train), distribution, recipe.model)


def engine_on(trainer: Trainer, processor: Processor, settings: GenerationSettings) -> MegatronEngine:
    """Return an engine that samples from this trainer's own weights, and may offload its optimizer."""
    return MegatronEngine(trainer.policy, processor, settings, partial(trainer.offload, weights=False))


def start_sft_trainer(recipe: Recipe, checkpoint: Path) -> CheckpointTrainer:
    """Start the supervised warm-up's trainer, for a recipe that `for_sft` returned."""
    start, objective = Checkpoint(checkpoint), CrossEntropyObjective()
    return CheckpointTrainer(start, recipe.train, objective, Distribution(), recipe.model)


def _copied(regions: Regions) -> Regions:
    """Copy all the regions to the host now, and free each once it has been used."""
    copies = deque((region, tensor.to("cpu", copy=True)) for region, tensor in regions)
    return (copies.popleft() for _ in range(len(copies)))


def _write_parts(parts: Mapping[Path, Regions], rank: int) -> dict[Path, Index]:
    return {folder: write_regions(regions, folder, rank) for folder, regions in parts.items()}
