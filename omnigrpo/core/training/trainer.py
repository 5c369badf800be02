"""Runs one rank of the trainer. Every method is collective: all ranks call it, in the same order."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.adapters import InitialAdapters, MergedWeights
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.hub.tensors import StoredTensors, whole_region
from omnigrpo.core.kernels.segments import to_device
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world, wait_for_ranks
from omnigrpo.core.model.rows import Row
from omnigrpo.core.model.shards import ModelShards
from omnigrpo.core.precision.weight_cache import unchanging_weights
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.guards import check_gradients
from omnigrpo.core.training.metrics import Throughput, sum_over_ranks
from omnigrpo.core.training.objectives import Logprobs, Objective, RowLoss
from omnigrpo.core.training.offload import Offloadable, ReferenceWeights
from omnigrpo.core.training.optimizer import Optimizer
from omnigrpo.core.training.packing import BatchBuilder, PlannedUpdate, Update

type RowLogprobs = Sequence[Tensor | None]  # per row; None on all but the last pipeline stage


class Trainer:
    def __init__(
        self,
        family: Family,
        settings: TrainSettings,
        objective: Objective,
        load_weights: Callable[[ModelShards], None],
        distribution: Distribution = Distribution(),  # noqa: B008
        adapters: StoredTensors | None = None,
    ) -> None:
        """Build this rank's shards. `load_weights` gives the starting model, which is also the reference.

        LoRA's adapters change nothing at first, unless they start from `adapters`.
        """
        ranks = join_world()
        family.check_layout(settings.parallel, ranks)
        if not any(tensor.part not in settings.freeze for tensor in family.model_tensors):
            raise UserError("train.freeze leaves nothing of this model to train. Take a part out of it.")
        arrange_ranks(settings.parallel)
        self.settings, self.objective = settings, objective
        self.replica: int = parallel_state.get_data_parallel_rank()
        replicas = ranks // settings.parallel.ranks_per_replica
        self.batch_builder = BatchBuilder(settings, replicas, family, objective)
        self.policy = Policy(family, settings, distribution)
        self.shards = self.policy.weight_shards
        load_weights(self.shards)
        self.policy.adapter_shards.load(adapters or InitialAdapters(settings.seed))
        self.trained_shards = self.policy.adapter_shards if settings.lora else self.shards
        wait_for_ranks()
        trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self._reference = ReferenceWeights(trained) if objective.needs_reference else None
        self._model = _data_parallel(self.policy)
        self.optimizer = Optimizer(
            self._model, self.trained_shards.shards, settings.optimizer, settings.offload_optimizer
        )
        self._gradients = Offloadable(
            (vars(parameter)["main_grad"] for parameter in trained), keep_values=False
        )
        self._state = Offloadable([] if settings.offload_optimizer else self.optimizer.state_tensors())
        self._weights = Offloadable(self.policy.parameters())

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]:
        """Run one step. Every rank is given all the groups, and keeps its DP replica's share."""
        return self.run_planned(self.batch_builder.plan(groups)[self.replica], step)

    def run_planned(self, planned: Sequence[PlannedUpdate], step: int) -> dict[str, float]:
        return self.run_updates(self.batch_builder.pack(planned), step)

    def run_updates(self, updates: Sequence[Update], step: int) -> dict[str, float]:
        throughput = Throughput(self.settings)
        old, references = self._old_logprobs(updates), self._reference_logprobs(updates)
        lr = self.settings.optimizer.lr_at(step, self.settings.steps)
        sums, norms = [], []
        for update, own_old, reference in zip(updates, old, references, strict=True):
            sums.append(self.forward_backward(update, own_old, reference))
            self.objective.check(sums[-1], step)
            norms.append(self.optimizer.step(lr))
        check_gradients(norms, step)
        finite = [norm for norm in norms if math.isfinite(norm)]
        metrics = {
            "loss": sum(own["loss"] for own in sums) / len(sums),
            "grad_norm": sum(finite) / len(finite),
            "skipped_updates": len(norms) - len(finite),
            "row_tokens": float(sum(update.row_tokens for update in updates)),
            "lr": lr,
        }
        if replayed := sum(own["replayed_choices"] for own in sums):
            metrics["router_mismatch_share"] = sum(own["differing_choices"] for own in sums) / replayed
        return metrics | self.objective.metrics(sums) | throughput.metrics(updates)

    def forward_backward(
        self, update: Update, old: RowLogprobs | None = None, reference: RowLogprobs | None = None
    ) -> dict[str, float]:
        """Leave the update's gradient for the optimizer. Return its loss, and the objective's sums."""
        self._model.zero_grad_buffer()
        choices = self.policy.replayed_choices.zero_()
        planned = max(update.normaliser, 1)

        def loss_of(index: int, current: Tensor) -> RowLoss:
            logprobs = Logprobs(current, old[index] if old else None, reference[index] if reference else None)
            loss, sums = self.objective.loss(logprobs, update.rows[index].targets)
            return loss / planned, sums | {"loss": loss.detach()}

        sums = sum_over_ranks(self._run_rows(update.rows, loss_of, forward_only=False))
        if self.settings.router_replay:  # recomputation counts both twice
            dist.all_reduce(choices)
            sums["differing_choices"], sums["replayed_choices"] = choices.tolist()
        # What the objective dropped is known only now, and must not dilute the rest.
        sums["normaliser"] = normaliser = max(planned - sums["dropped"], 1)
        if normaliser != planned:
            self._model.scale_gradients(torch.tensor(planned / normaliser, device=self.policy.device))
        sums["loss"] /= normaliser
        return sums

    @torch.no_grad()
    def logprobs(self, rows: Sequence[Row]) -> RowLogprobs:
        results = self._run_rows(
            rows, lambda _, current: (current.sum(), {"logprobs": current}), forward_only=True
        )
        return [result["logprobs"] for result in results] or [None] * len(rows)

    def weights(self, trained_only: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the model under its hub names, one tensor at a time. Use each before the next update.

        LoRA's adapters are merged into the weights.
        """
        adapters, frozen = self.policy.adapters, self.settings.freeze
        stored = self.shards.reading_ahead()
        if adapters:
            stored = MergedWeights(adapters, stored, self.trained_shards.reading_ahead())
        for tensor in self.policy.family.model_tensors:
            if not trained_only or (adapters.adapts(tensor) if adapters else tensor.part not in frozen):
                yield tensor.name, tensor.assemble(stored)

    def unmerged_weights(self, trained_only: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield as `weights` does, but for an engine that takes adapters: those come under their own keys."""
        if not (adapters := self.policy.adapters):
            yield from self.weights(trained_only)
            return
        stored = self.shards.reading_ahead()
        for tensor in () if trained_only else self.policy.family.model_tensors:
            yield tensor.name, tensor.assemble(stored)
        for key, shape in adapters.shapes.items():
            yield key, self.trained_shards.read(whole_region(key, shape))

    def offload(self, weights: bool) -> None:
        """Leave the GPU to a colocated engine. A refit still needs the weights; generating does not."""
        if self.policy.device.type == "cuda":
            for memory in (self._gradients, self._state, *([self._weights] if weights else [])):
                memory.offload()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        for memory in (self._gradients, self._state, self._weights):
            memory.restore()

    def _old_logprobs(self, updates: Sequence[Update]) -> Sequence[RowLogprobs | None]:
        # The first update is on-policy: its own forward pass gives the old logprobs.
        needed = self.objective.needs_old_logprobs
        return [None, *(self.logprobs(update.rows) if needed else None for update in updates[1:])]

    def _reference_logprobs(self, updates: Sequence[Update]) -> Sequence[RowLogprobs | None]:
        if self._reference is None:
            return [None] * len(updates)
        with self._reference.in_place():
            return [self.logprobs(update.rows) for update in updates]

    def _run_rows(
        self,
        rows: Sequence[Row],
        loss_of: Callable[[int, Tensor], RowLoss],
        forward_only: bool,
    ) -> list[dict[str, Tensor]]:
        def forward(indices: Iterator[int], model: Any) -> tuple[Tensor, Any]:
            index = next(indices)

            def finish(logprobs: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
                loss, sums = loss_of(index, logprobs)
                return loss, loss.new_zeros((), dtype=torch.int), sums

            assumed = None if forward_only else self.objective.assumed_logprobs(rows[index].targets)
            predict_grad = (
                None if assumed is None else partial(_predict_grad, assumed, partial(loss_of, index))
            )
            return model(rows[index], encoders[index], predict_grad), finish

        if not rows:
            return []
        encoders = self.policy.plan_images(rows)
        # LoRA is chosen to save memory, so it quantises a weight at each use and keeps no copy.
        with nullcontext() if self.settings.lora else unchanging_weights():
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(range(len(rows))),
                model=[self._model],
                num_microbatches=len(rows),
                seq_length=self.settings.row_tokens,  # unused: stages tell each other every row's shape
                micro_batch_size=1,
                forward_only=forward_only,
            )


@torch.enable_grad()
def _predict_grad(
    assumed: Tensor, loss_of: Callable[[Tensor], Any], known: slice, logprobs: Tensor
) -> Tensor:
    """Return the loss's gradient at some of a row's logprobs, supposing that the others are as assumed."""
    assumed = to_device(assumed, logprobs.device).clone()
    assumed[known] = logprobs
    loss, _ = loss_of(assumed.requires_grad_())
    return torch.autograd.grad(loss, assumed)[0][known]


def _data_parallel(policy: Policy) -> Any:
    config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    # Given no token count, Megatron adds the gradients up and leaves the normalising to the loss.
    policy.config.finalize_model_grads_func = lambda models, _, **options: finalize_model_grads(
        models, **options
    )
    return DistributedDataParallel(policy.config, config, policy)
