"""One rank of the trainer. Every method is collective: all ranks call it, in the same order."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.layout import check_layout
from omnigrpo.core.kernels.segments import to_device
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world, wait_for_ranks
from omnigrpo.core.model.rows import Row
from omnigrpo.core.model.shards import ModelShards
from omnigrpo.core.precision.weight_cache import unchanging_weights
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.guards import check_agreement, check_gradients
from omnigrpo.core.training.loss import Logprobs, row_loss
from omnigrpo.core.training.metrics import Figures, Throughput, combine, over_all_ranks
from omnigrpo.core.training.offload import Offloadable, ReferenceWeights
from omnigrpo.core.training.optimizer import Optimizer
from omnigrpo.core.training.packing import BatchBuilder, RewardedGroup, Update

type RowLogprobs = Sequence[Tensor | None]  # per row; None on all but the last pipeline stage


class Trainer:
    def __init__(
        self,
        family: Family,
        settings: TrainSettings,
        load_weights: Callable[[ModelShards], None],
        distribution: Distribution = Distribution(),  # noqa: B008
    ) -> None:
        """`load_weights` gives the starting model, which is also the KL term's reference."""
        ranks = join_world()
        check_layout(family, settings.parallel, ranks)
        if not any(tensor.part not in settings.freeze for tensor in family.model_tensors):
            raise UserError("train.freeze leaves nothing of this model to train. Take a part out of it.")
        arrange_ranks(settings.parallel)
        self.settings = settings
        self.replica: int = parallel_state.get_data_parallel_rank()
        self.batch_builder = BatchBuilder(settings, ranks // settings.parallel.ranks_per_replica, family)
        self.policy = Policy(family, settings, distribution)
        self.shards = ModelShards(self.policy)
        load_weights(self.shards)
        wait_for_ranks()
        trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self._reference = ReferenceWeights(trained) if settings.loss.kl else None
        self._model = _data_parallel(self.policy)
        self.optimizer = Optimizer(
            self._model, self.shards.shards, settings.optimizer, settings.offload_optimizer
        )
        self._gradients = Offloadable(
            (vars(parameter)["main_grad"] for parameter in trained), keep_values=False
        )
        self._state = Offloadable([] if settings.offload_optimizer else self.optimizer.state_tensors())
        self._weights = Offloadable(self.policy.parameters())

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]:
        """One GRPO step. Every rank is given all the groups, and keeps its replica's share."""
        return self.run_updates(self.batch_builder.plan(groups)[self.replica], step)

    def run_updates(self, updates: Sequence[Update], step: int) -> dict[str, float]:
        throughput = Throughput(self.settings)
        # The first update is on-policy: its own forward pass gives the old logprobs.
        old = [None, *(self.logprobs(update.rows) for update in updates[1:])]
        references = self._reference_logprobs(updates)
        lr = self.settings.optimizer.lr_at(step)
        figures, norms = [], []
        for update, own_old, reference in zip(updates, old, references, strict=True):
            figures.append(self.forward_backward(update, own_old, reference))
            check_agreement(figures[-1], self.settings.mismatch, step, self.settings.group_size)
            norms.append(self.optimizer.step(lr))
        check_gradients(norms, step)
        return _step_metrics(combine(figures), norms) | throughput.metrics(updates) | {"lr": lr}

    def forward_backward(
        self, update: Update, old: RowLogprobs | None = None, reference: RowLogprobs | None = None
    ) -> Figures:
        """Leave the update's gradient, summed over all ranks, for the optimizer."""
        self._model.zero_grad_buffer()
        planned = max(update.normaliser, 1)

        def loss_of(index: int, current: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            logprobs = Logprobs(current, old[index] if old else None, reference[index] if reference else None)
            loss, figures = row_loss(
                logprobs, update.rows[index].targets, self.settings.loss, self.settings.mismatch.limit
            )
            return loss / planned, figures

        figures = over_all_ranks(self._run_rows(update.rows, loss_of, forward_only=False))
        # Completions are found to mismatch only now, and must not dilute the others.
        counted = max(planned - figures["uncounted"], 1)
        if counted != planned:
            self._model.scale_gradients(torch.tensor(planned / counted, device=self.policy.device))
        for name in ("loss", "kl", "clipped"):
            figures[name] /= counted
        figures["row_tokens"] = update.row_tokens
        return figures

    @torch.no_grad()
    def logprobs(self, rows: Sequence[Row]) -> RowLogprobs:
        results = self._run_rows(
            rows, lambda _, current: (current.sum(), {"logprobs": current}), forward_only=True
        )
        return [result["logprobs"] for result in results] or [None] * len(rows)

    def weights(self, trained_only: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The model under its hub names, one tensor at a time. Use each before the next update."""
        for tensor in self.policy.family.model_tensors:
            if not (trained_only and tensor.part in self.settings.freeze):
                yield tensor.name, tensor.assemble(self.shards)

    def offload(self, weights: bool) -> None:
        """Leave the GPU to a colocated engine. A refit still needs the weights; generating does not."""
        if self.policy.device.type == "cuda":
            for memory in (self._gradients, self._state, *([self._weights] if weights else [])):
                memory.offload()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        for memory in (self._gradients, self._state, self._weights):
            memory.restore()

    def _reference_logprobs(self, updates: Sequence[Update]) -> Sequence[RowLogprobs | None]:
        if self._reference is None:
            return [None] * len(updates)
        with self._reference.in_place():
            return [self.logprobs(update.rows) for update in updates]

    @unchanging_weights()
    def _run_rows(
        self,
        rows: Sequence[Row],
        loss_of: Callable[[int, Tensor], tuple[Tensor, dict[str, Tensor]]],
        forward_only: bool,
    ) -> list[dict[str, Tensor]]:
        def forward(indexes: Iterator[int], model: Any) -> tuple[Tensor, Any]:
            index = next(indexes)

            def finish(logprobs: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
                loss, figures = loss_of(index, logprobs)
                return loss, loss.new_zeros((), dtype=torch.int), figures

            # A completion's own loss is not known until all of its logprobs are.
            predictable = not forward_only and self.settings.loss.level == "token"
            predict_grad = (
                partial(_predict_grad, rows[index], partial(loss_of, index)) if predictable else None
            )
            return model(rows[index], encoders[index], predict_grad), finish

        if not rows:
            return []
        encoders = self.policy.plan_images(rows)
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
def _predict_grad(row: Row, loss_of: Callable[[Tensor], Any], known: slice, logprobs: Tensor) -> Tensor:
    """The loss's slope at some logprobs, if the row's others equal the sampler's."""
    assumed = to_device(row.targets.sampler_logprobs, logprobs.device).clone()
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


def _step_metrics(total: Figures, norms: Sequence[float]) -> dict[str, float]:
    finite = [norm for norm in norms if math.isfinite(norm)]
    return {
        "loss": total["loss"] / len(norms),
        "kl": total["kl"] / len(norms),
        "clipped_share": total["clipped"] / len(norms),
        "grad_norm": sum(finite) / len(finite),
        "skipped_updates": len(norms) - len(finite),
        "tmpe": total["errors"] / total["tokens"],
        "worst_tmpe": total["worst_tmpe"],
        "mismatched_completions": total["mismatched"],
        "row_tokens": total["row_tokens"],
    }
