"""The `train` section: the objective, the optimizer and the parallel layout."""

from typing import Literal, Self

from pydantic import model_validator

from omnigrpo.core.recipes.section import Section, convergence, execution, section

type Precision = Literal["auto", "fp32", "bf16", "fp8", "mxfp8", "nvfp4"]
type TrainDispatcher = Literal["alltoall", "deepep", "hybridep"]
type LowPrecision = Literal["fp8", "mxfp8", "nvfp4"]
type OptimizerState = Literal["fp32", "compact"]
type Part = Literal["tower", "projector", "router", "language_model"]


def weight_precision(precision: Precision) -> Precision:
    """A low precision is of the trainer's products only: weights, generation and evaluation are in bf16."""
    return precision if precision in ("auto", "fp32") else "bf16"


class ParallelSettings(Section):
    tp: int = execution(1, "Tensor parallelism, always with sequence parallelism.", ge=1)
    pp: int = execution(1, "Pipeline stages.", ge=1)
    cp: int = execution(1, "Context parallelism.", ge=1)
    ep: int = execution(1, "Expert parallelism.", ge=1)

    @property
    def ranks_per_replica(self) -> int:
        return self.tp * self.pp * self.cp


class LossSettings(Section):
    baseline: Literal["group", "leave_one_out"] = convergence(
        "group", "Compare a reward with its group's mean, or with the mean of the others."
    )
    scale_by_std: bool = convergence(True, "Divide advantages by the group's standard deviation.")
    level: Literal["token", "sequence"] = convergence(
        "token", "Clip and average by token, or by whole completion (GSPO)."
    )
    clip_low: float = convergence(0.2, "The ratio is clipped below at 1 minus this.", gt=0, lt=1)
    clip_high: float = convergence(0.2, "The ratio is clipped above at 1 plus this.", gt=0)
    dual_clip: float | None = convergence(None, "Cap the ratio here for negative advantages; often 3.", gt=1)
    kl: float = convergence(0.0, "The weight of the KL term to the starting model; 0 loads none.", ge=0)
    importance_cap: float | None = convergence(
        None, "Weigh the loss by trainer over sampler probability, truncated here; often 2.", ge=1
    )
    mask_truncated: bool = convergence(False, "Leave completions that hit the length limit out of the loss.")


class OptimizerSettings(Section):
    lr: float = convergence(1e-6, "AdamW's learning rate, constant after warm-up.", gt=0)
    warmup_steps: int = convergence(0, "Steps over which the rate rises linearly.", ge=0)
    warmup_from: float = convergence(0.1, "The first step's share of the rate, in a warm-up.", ge=0, le=1)
    beta1: float = convergence(0.9, "Adam's first-moment decay.", ge=0, lt=1)
    beta2: float = convergence(0.999, "Adam's second-moment decay.", ge=0, lt=1)
    eps: float = convergence(1e-8, "Adam's epsilon.", gt=0)
    weight_decay: float = convergence(0.0, "Decoupled weight decay, on matrices only.", ge=0)
    clip_grad: float = convergence(1.0, "The largest gradient norm.", gt=0)
    state: OptimizerState = convergence(
        "fp32", "`compact` keeps Adam's moments in bf16: 12 bytes a parameter in all, in place of 18."
    )

    def lr_at(self, step: int) -> float:
        """The rate of a step, counted from 1. Every update of that step uses it."""
        if step > self.warmup_steps:
            return self.lr
        return self.lr * (self.warmup_from + (1 - self.warmup_from) * (step - 1) / self.warmup_steps)


class LigerSettings(Section):
    rms_norm: bool = execution(False, "Use Liger's RMSNorm in place of ours.")
    cross_entropy: bool = execution(False, "Use Liger's cross-entropy in place of ours; needs tp 1.")


class MismatchSettings(Section):
    limit: float = convergence(2.0, "The highest TMPE that one completion may have.", gt=1)
    action: Literal["mask", "stop"] = convergence(
        "mask", "Past the limit: leave that completion out of the loss, or stop the run."
    )


class CheckpointSettings(Section):
    every: int = execution(10, "Steps between saves. The last step is always saved.", ge=1)
    keep_best: int = execution(0, "Keep this many best-validated saves beside the two newest.", ge=0)
    background: bool = execution(
        True, "Write a save while the next step runs, from a copy in host memory: 14 bytes a parameter."
    )


class WatchdogSettings(Section):
    patience: int = execution(5, "Steps for which a high TMPE or a low reward must last.", ge=1)
    tmpe: float = execution(1.2, "Stop when TMPE stays above this.", gt=1)
    reward_drop: float | None = execution(
        0.5, "Stop when the reward has lost this share of its best, and noise cannot explain it.", gt=0
    )
    stall_minutes: float = execution(
        60, "Stop when start-up, a step or an evaluation's batch takes this long.", gt=0
    )


class ValidationSettings(Section):
    every: int = execution(0, "Steps between validations during training; 0 for none.", ge=0)
    rows: int = execution(256, "The held-out rows that each of those uses.", ge=1)

    def is_due(self, step: int) -> bool:
        return bool(self.every) and step % self.every == 0


class TrainSettings(Section):
    steps: int = convergence(100, "Rollout steps. Raising it extends a finished run.", ge=1)
    seed: int = convergence(42, "Data order and sampling derive from it.", ge=0)
    first_row: int = convergence(0, "Rows of the data order to pass over, as earlier runs saw them.", ge=0)
    prompts_per_step: int = convergence(8, "Groups per rollout step.", ge=1)
    group_size: int = convergence(16, "Completions per prompt.", ge=2)
    updates_per_step: int = convergence(1, "Optimizer updates per rollout, each of whole groups.", ge=1)
    sampling_rounds: int = convergence(
        1, "Dynamic sampling: draw up to this many batches to replace groups whose rewards all agree.", ge=1
    )
    precision: Precision = convergence(
        "bf16",
        "Of weights and activations. `auto` is bf16 where the hardware has it, else fp32. "
        "`fp8`, `mxfp8` and `nvfp4` are bf16 with the trainer's matrix products in that format.",
    )
    emulate_precision: bool = convergence(
        False, "Round as `fp8`, `mxfp8` or `nvfp4` does, on any hardware and without the speed."
    )
    freeze: tuple[Part, ...] = convergence(("router",), "The parts of the model that are not trained.")
    loss: LossSettings = section(LossSettings, "The objective.")
    optimizer: OptimizerSettings = section(OptimizerSettings, "AdamW and its schedule.")
    mismatch: MismatchSettings = section(MismatchSettings, "When sampler and trainer disagree.")
    share_prompts: bool = execution(True, "Run each prompt and its images once per group.")
    row_tokens: int = execution(8192, "Tokens per packed row (a micro-batch). Lower it to save memory.", ge=1)
    recompute: bool = execution(False, "Recompute activations in the backward pass, to save memory.")
    offload_optimizer: bool = execution(False, "Keep the optimizer's state in host memory; steps get slower.")
    dispatcher: TrainDispatcher = execution(
        "alltoall", "How tokens reach their experts when ep > 1: our own way, or Megatron's `flex` backends."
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
        return self
