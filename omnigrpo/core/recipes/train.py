"""The `train` section: the objective, the optimizer and the parallel layout."""

import math
from typing import Literal, Self, get_args

from pydantic import model_validator

from omnigrpo.core.recipes.section import Section, convergence, execution, section

type Precision = Literal["auto", "fp32", "bf16", "fp8", "mxfp8", "nvfp4"]
type TrainDispatcher = Literal["alltoall", "deepep", "hybridep"]
type LowPrecision = Literal["fp8", "mxfp8", "nvfp4"]
type OptimizerState = Literal["fp32", "compact"]
type Part = Literal["tower", "projector", "router", "language_model"]
type LoraTarget = Literal[
    "attention", "mamba", "mamba_out", "mlp", "shared_experts", "experts", "projector", "tower"
]


def weight_precision(precision: Precision) -> Precision:
    """Return the precision of weights and generation. Low precisions apply only to training's matmuls."""
    return precision if precision in ("auto", "fp32") else "bf16"


class ParallelSettings(Section):
    tp: int = execution(1, "Tensor parallelism, always with sequence parallelism.", ge=1)
    pp: int = execution(1, "Pipeline parallelism: the number of stages.", ge=1)
    cp: int = execution(1, "Context parallelism.", ge=1)
    ep: int = execution(1, "Expert parallelism.", ge=1)

    @property
    def ranks_per_replica(self) -> int:
        return self.tp * self.pp * self.cp


class LossSettings(Section):
    baseline: Literal["group", "leave_one_out"] = convergence(
        "group", "The advantage's baseline: the group's mean reward, or the mean of the others."
    )
    scale_by_std: bool = convergence(True, "Divide advantages by the group's standard deviation.")
    level: Literal["token", "sequence"] = convergence(
        "token", "Clip and average by token, or by whole completion (GSPO)."
    )
    clip_low: float = convergence(0.2, "Clip the policy ratio below at 1 minus this.", gt=0, lt=1)
    clip_high: float = convergence(0.2, "Clip the policy ratio above at 1 plus this.", gt=0)
    dual_clip: float | None = convergence(None, "Cap the ratio here for negative advantages; often 3.", gt=1)
    kl: float = convergence(0.0, "The weight of the KL penalty to the starting model; 0 turns it off.", ge=0)
    importance_cap: float | None = convergence(
        None, "Truncated importance sampling: cap the trainer/sampler ratio here; often 2.", ge=1
    )
    mask_truncated: bool = convergence(False, "Leave completions that hit the length limit out of the loss.")


class OptimizerSettings(Section):
    lr: float = convergence(1e-6, "AdamW's learning rate, at the end of the warm-up.", gt=0)
    schedule: Literal["constant", "linear", "cosine"] = convergence(
        "constant", "How the learning rate falls after the warm-up."
    )
    decay_steps: int | None = convergence(
        None, "The step at which the fall ends. Unset is `train.steps`, so a longer run starts anew.", ge=1
    )
    decay_to: float = convergence(0.0, "The share of `lr` at which the fall ends.", ge=0, le=1)
    warmup_steps: int = convergence(0, "Steps over which the learning rate rises linearly.", ge=0)
    warmup_from: float = convergence(0.1, "The share of `lr` at which the warm-up starts.", ge=0, le=1)
    beta1: float = convergence(0.9, "Adam's first-moment decay.", ge=0, lt=1)
    beta2: float = convergence(0.999, "Adam's second-moment decay.", ge=0, lt=1)
    eps: float = convergence(1e-8, "Adam's epsilon.", gt=0)
    weight_decay: float = convergence(0.0, "Decoupled weight decay, on matrices only.", ge=0)
    clip_grad: float = convergence(1.0, "Clip the gradient norm to this.", gt=0)
    state: OptimizerState = convergence(
        "fp32", "`compact` keeps Adam's moments in bf16: 12 bytes a parameter in all, in place of 18."
    )

    def lr_at(self, step: int, steps: int = 1) -> float:
        """Return the learning rate of a step, counted from 1, in a run of `steps`. All its updates use it."""
        if step <= self.warmup_steps:
            return self.lr * (self.warmup_from + (1 - self.warmup_from) * (step - 1) / self.warmup_steps)
        if self.schedule == "constant":
            return self.lr
        done = min(
            (step - 1 - self.warmup_steps) / max((self.decay_steps or steps) - self.warmup_steps, 1), 1
        )
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.lr * (self.decay_to + (1 - self.decay_to) * left)


class LoraSettings(Section):
    rank: int = convergence(16, "The rank of each adapter.", ge=1, le=256)
    alpha: float | None = convergence(
        None, "Adapters are scaled by alpha / rank. Unset is twice the rank.", gt=0
    )
    targets: tuple[LoraTarget, ...] = convergence(
        ("attention", "mamba", "mlp", "shared_experts", "experts"),
        "The linear layers that get adapters, where the model has them. `mamba` is Mamba's input "
        "projection, and `mamba_out` its output projection.",
        min_length=1,
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    @property
    def parts(self) -> set[Part]:
        return {it if it == "projector" or it == "tower" else "language_model" for it in self.targets}


class LigerSettings(Section):
    rms_norm: bool = execution(False, "Use Liger's RMSNorm in place of ours.")
    cross_entropy: bool = execution(False, "Use Liger's cross-entropy in place of ours; needs tp 1.")


class MismatchSettings(Section):
    limit: float = convergence(
        2.0,
        "The highest token multiplicative probability error (TMPE) that one completion may have: the mean of"
        " exp(abs(trainer logprob - sampler logprob)), which is 1 when they agree.",
        gt=1,
    )
    action: Literal["mask", "stop"] = convergence(
        "mask", "Above the limit, leave that completion out of the loss, or stop the run."
    )


NEWEST_SAVES = 2  # are always kept: the second stands in if the first is damaged


class CheckpointSettings(Section):
    every: int = execution(10, "Steps between checkpoints. The last step is always saved.", ge=1)
    keep_best: int = execution(0, "Keep this many best-validated checkpoints, besides the two newest.", ge=0)
    background: bool = execution(
        True, "Write checkpoints during the next step, from a copy in host memory: 14 bytes a parameter."
    )


class WatchdogSettings(Section):
    patience: int = execution(5, "Steps that a high TMPE or a low reward must last to stop the run.", ge=1)
    tmpe: float = execution(1.2, "Stop when TMPE (see `train.mismatch.limit`) stays above this.", gt=1)
    reward_drop: float | None = execution(
        0.5, "Stop when the reward falls from its best by this share, and by more than noise.", gt=0
    )
    stall_minutes: float = execution(
        60, "Stop when start-up, a step or an evaluation's batch takes this long.", gt=0
    )


class ValidationSettings(Section):
    every: int = execution(0, "Steps between validations during training; 0 for none.", ge=0)
    rows: int = execution(256, "The number of held-out rows in each validation.", ge=1)

    def is_due(self, step: int) -> bool:
        return bool(self.every) and step % self.every == 0


class TrainSettings(Section):
    steps: int = convergence(100, "Rollout steps. Raising it extends a finished run.", ge=1)
    seed: int = convergence(42, "The seed for data order and sampling.", ge=0)
    first_row: int = convergence(0, "Skip this many rows of the data order, which earlier runs used.", ge=0)
    prompts_per_step: int = convergence(8, "Prompts, and so groups, per rollout step.", ge=1)
    group_size: int = convergence(16, "Completions per prompt.", ge=2)
    updates_per_step: int = convergence(1, "Optimizer updates per rollout step; groups are not split.", ge=1)
    sampling_rounds: int = convergence(
        1, "Dynamic sampling: draw up to this many batches to replace groups whose rewards all agree.", ge=1
    )
    precision: Precision = convergence(
        "bf16",
        "The precision of weights and activations. `auto` is bf16 if the hardware has it, else fp32. `fp8`, "
        "`mxfp8` and `nvfp4` are bf16 with the trainer's matmuls in that format.",
    )
    emulate_precision: bool = convergence(
        False, "Emulate the rounding of `fp8`, `mxfp8` or `nvfp4` on any hardware, with no speed-up."
    )
    freeze: tuple[Part, ...] = convergence(("router",), "The parts of the model that are not trained.")
    lora: LoraSettings | None = convergence(
        None, "Train low-rank adapters (LoRA) and freeze every weight. Setting any of its keys turns it on."
    )
    router_replay: bool | Literal["auto"] = convergence(
        False,
        "Train each token through the experts that the sampler chose for it. `auto` does so with the "
        "`megatron` engine, and not with vLLM.",
    )
    loss: LossSettings = section(LossSettings, "The objective.")
    optimizer: OptimizerSettings = section(OptimizerSettings, "AdamW and its schedule.")
    mismatch: MismatchSettings = section(MismatchSettings, "When sampler and trainer disagree.")
    share_prompts: bool = execution(True, "Run each prompt and its images once per group.")
    row_tokens: int = execution(8192, "Tokens per packed row (a micro-batch). Lower it to save memory.", ge=1)
    recompute: bool = execution(False, "Recompute activations in the backward pass, to save memory.")
    offload_optimizer: bool = execution(False, "Keep the optimizer's state in host memory; steps get slower.")
    dispatcher: TrainDispatcher = execution(
        "alltoall",
        "How tokens reach their experts when ep > 1: our all-to-all, or a Megatron `flex` backend.",
    )
    liger: LigerSettings = section(LigerSettings, "Liger's kernels, on GPUs.")
    parallel: ParallelSettings = section(ParallelSettings, "The layout; data parallelism takes the rest.")
    checkpoints: CheckpointSettings = section(CheckpointSettings, "Saving.")
    watchdog: WatchdogSettings = section(WatchdogSettings, "When a run has gone wrong.")
    validation: ValidationSettings = section(ValidationSettings, "Validating during training.")

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.prompts_per_step % self.updates_per_step:
            raise ValueError(
                f"updates are of whole groups, so updates_per_step ({self.updates_per_step}) "
                f"must divide prompts_per_step ({self.prompts_per_step})"
            )
        if self.liger.cross_entropy and self.parallel.tp > 1:
            raise ValueError("liger.cross_entropy cannot take a vocabulary that tp has sharded; turn it off")
        if self.checkpoints.keep_best and not self.validation.every:
            raise ValueError("checkpoints.keep_best needs scores; set validation.every too")
        if self.lora and (both := sorted(self.lora.parts & {*self.freeze})):
            raise ValueError(f"lora.targets adapts the {both[0]}, and freeze lists it; take it out of one")
        return self

    @property
    def frozen(self) -> tuple[Part, ...]:
        """The parts that training changes neither in their weights nor through adapters."""
        if not self.lora:
            return self.freeze
        return tuple(part for part in get_args(Part.__value__) if part not in self.lora.parts)

    def trains_weights(self, part: Part) -> bool:
        return not self.lora and part not in self.freeze
