"""The `sft` section: the supervised warm-up, and what it takes from the `train` section."""

from typing import Literal

from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.section import Section, convergence
from omnigrpo.core.recipes.train import OptimizerSettings, TrainSettings

LEAST_DEFAULT_LR = 1e-5  # GRPO's usual 1e-6 is too low to teach a format in a few steps
# The warm-up follows every other key of `train`, including any that is added later.
GRPO_ONLY = ("first_row", "sampling_rounds", "router_replay", "loss", "mismatch", "validation")
_ADAM_KEYS = {"beta1", "beta2", "eps", "weight_decay", "clip_grad", "state"}


class SftSettings(Section):
    steps: int = convergence(
        0, "Supervised updates before GRPO; 0 for no warm-up. Raising it extends a finished one.", ge=0
    )
    batch_size: int = convergence(16, "Rows per step, over all ranks.", ge=1)
    lr: float | None = convergence(
        None, "AdamW's learning rate. Unset is `train.optimizer.lr`, but at least 1e-5.", gt=0
    )
    schedule: Literal["constant", "linear", "cosine"] = convergence(
        "constant",
        "How the learning rate falls to 0. If it falls, a longer warm-up starts anew.",
    )
    warmup_steps: int = convergence(0, "Steps over which the learning rate rises linearly.", ge=0)

    def trainer_settings(self, train: TrainSettings) -> TrainSettings:
        """Return the trainer's settings for the warm-up. GRPO's own keys are back at their defaults."""
        optimizer = OptimizerSettings(
            lr=self.lr or max(train.optimizer.lr, LEAST_DEFAULT_LR),
            schedule=self.schedule,
            decay_steps=None if self.schedule == "constant" else self.steps or None,
            warmup_steps=self.warmup_steps,
            **train.optimizer.model_dump(include=_ADAM_KEYS),
        )
        batch = {"prompts_per_step": self.batch_size, "group_size": 1, "updates_per_step": 1}
        own = {"steps": self.steps, "optimizer": optimizer, "checkpoints.keep_best": 0}
        defaults = {name: value for name, value in TrainSettings() if name in GRPO_ONLY}
        return changed(train, defaults | batch | own)
