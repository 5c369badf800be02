"""The engine with a model of its own, in generation's layout, on all the ranks of this world."""

from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.convert import read_hub
from omnigrpo.core.generation.engine import NamedTensors, RefitError
from omnigrpo.core.generation.megatron.engine import MegatronEngine
from omnigrpo.core.generation.transports import Meeting, Receiver, Transport, torch_receiver
from omnigrpo.core.models.layout import check_generation_layout
from omnigrpo.core.models.megatron.policy import Distribution, Policy
from omnigrpo.core.models.megatron.ranks import arrange_ranks, join_world
from omnigrpo.core.models.megatron.shards import ModelShards
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import TrainSettings, weight_precision


class StandaloneEngine(MegatronEngine):
    shares_weights = False

    def __init__(self, folder: Path, recipe: Recipe, load_weights: bool = True) -> None:
        """Without `load_weights` the folder needs none, and the first refit must bring every tensor."""
        processor, parallel = Processor(folder, recipe.model), recipe.generation.parallel
        check_generation_layout(processor.family, parallel, join_world())
        arrange_ranks(parallel)
        # Nothing is frozen, so no image's features outlive a refit.
        precision, row_tokens = weight_precision(recipe.train.precision), recipe.train.row_tokens
        settings = TrainSettings(precision=precision, row_tokens=row_tokens, parallel=parallel, freeze=())
        policy = Policy(processor.family, settings, Distribution())
        super().__init__(policy, processor, recipe.generation)
        self._shards = ModelShards(policy)
        self._shapes = {tensor.name: tensor.shape for tensor in processor.family.model_tensors}
        self._unwritten = set(self._shapes)
        if load_weights:
            self.refit((named for named in read_hub(folder, processor.family) if named[0] in self._shapes), 0)

    def refit(self, tensors: NamedTensors, version: int) -> None:
        for named in tensors:
            self.load_bucket([named])
        self.finish_refit(version)

    def receiver(self, transport: Transport, meeting: Meeting | None) -> Receiver:
        assert transport == "torch" and meeting
        return torch_receiver(meeting)

    def load_bucket(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        """Whole tensors under their hub names, of which each rank keeps its own shards."""
        if strange := [name for name, tensor in bucket if self._shapes.get(name) != tensor.shape]:
            raise RefitError(
                f"The model has no place for {len(strange)} tensors of a refit: {', '.join(strange[:8])}"
            )
        self._shards.load_hub_tensors(bucket)
        self._unwritten -= {name for name, _ in bucket}

    def finish_refit(self, version: int) -> None:
        if unwritten := sorted(self._unwritten):
            raise RefitError(
                f"{len(unwritten)} of the model's tensors were never sent: {', '.join(unwritten[:8])}"
            )
        self._version = version

    def close(self) -> None:
        del self._steps  # NCCL does not close while a graph that captured its collectives is alive
        dist.destroy_process_group()
