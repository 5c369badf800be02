"""Times whole GRPO steps of `omni-clevr-lora-1g` on ragged completions, and measures their memory.

After a short first step and a save, the second step runs from that save with router replay and without. Both
sample the same tokens, so the two times differ only by replay, and the two TMPEs only by its effect.
"""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from omnigrpo.core.benchmarks.measuring import Enough, GpuMemory, device_name, seconds_of
from omnigrpo.core.benchmarks.ragged_workload import FILLING_STEPS, ragged_recipe, ragged_rows, stop_at_random
from omnigrpo.core.benchmarks.subject import load_processor
from omnigrpo.core.checkpoints.random_models import RandomCheckpoint
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GIB, find_gpu
from omnigrpo.core.planning.memory import gpu_phases, total
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import run_grpo

_REPORTED = (
    "prompt_length",
    "completion_length",
    "teaching_groups_share",
    "tmpe",
    "router_mismatch_share",
    "grad_norm",
    "sampled_tokens",
    "stale_steps",
    "stale_tmpe",
    "gpu_wait_share",
    "allocator_retries",
)


def run(
    model: str = "random:omni-30b",
    prompts: PositiveInt = 32,
    new_tokens: PositiveInt = 2048,
    repeats: PositiveInt = 1,
    recompute: bool | None = None,
    without_replay: bool = True,
    max_staleness: NonNegativeInt = 0,
    steps: PositiveInt = 2,
    precision: Literal["auto", "fp8"] = "auto",
) -> dict[str, Any]:
    """`recompute` is by default what the recipe takes for this GPU, and `precision` is the sampler's.

    With `max_staleness`, `steps` more are timed with carry-over, after two that fill the batch.
    """
    # Without replay, random weights would lose most completions to the mismatch limit.
    overrides = ["train.steps=2", "train.mismatch.limit=1e30", f"generation.precision={precision}"]
    overrides += [f"train.recompute={recompute}"] * (recompute is not None)
    processor, recipe = load_processor(model), ragged_recipe(model, prompts, new_tokens, overrides)
    stop_at_random(processor)
    rows = ragged_rows(prompts * (2 + FILLING_STEPS + steps + max_staleness if max_staleness else 2))
    trainer = start_trainer(recipe, RandomCheckpoint(resolve_model(recipe.model).metadata_folder()))
    peaks = _Peaks(engine_on(trainer, processor, recipe.generation))
    timed: dict[str, list[dict[str, float]]] = {"replay": [], "no_replay": []}
    with tempfile.TemporaryDirectory() as scratch, Grader(recipe.rewards, False) as grader:

        def train(changes: dict[str, Any], state: TrainingState) -> TrainingState:
            own = changed(recipe, changes)
            source, saves = (
                RolloutSource(own, rows, {}, processor, grader),
                _FirstSave(Path(scratch), own.train),
            )
            return run_grpo(peaks, trainer, source, saves, peaks, state)

        short = {
            "train.prompts_per_step": max(prompts // 8, 1),
            "generation.max_new_tokens": min(new_tokens, 256),
        }
        first = train({"train.steps": 1, **short}, TrainingState())
        save = Saves(Path(scratch), recipe.train).path(1)
        save_gib = sum(file.stat().st_size for file in save.rglob("*")) / GIB
        for name in [*timed][: 1 + without_replay] * repeats:
            resume_s = seconds_of(lambda: trainer.resume(save))
            metrics = train({"train.router_replay": name == "replay"}, first).history[-1]
            timed[name].append(_report(metrics, prompts * recipe.train.group_size))
        memory = {"peak_gib": dict(peaks.gib), "planned_gib": _planned(recipe, processor.family)}
        if max_staleness:
            carrying = {"train.steps": 10**6, "generation.max_staleness": max_staleness}
            peaks.stop_after = 1 + FILLING_STEPS + steps
            with suppress(Enough):  # before the run's end, where the batch would empty
                train(carrying, first)
            memory["carried_over_peak_gib"] = peaks.gib
            memory["carried_over_planned_gib"] = _planned(changed(recipe, carrying), processor.family)
            timed["carried_over"] = [
                _report(it, prompts * recipe.train.group_size) for it in peaks.history[-steps:]
            ]
    return {
        "device": device_name(),
        "recompute": recipe.train.recompute,
        "steps": timed,
        "save_gib": save_gib,
        "resume_s": resume_s,
        **memory,
    }


def _report(metrics: Mapping[str, float], completions: int) -> dict[str, float]:
    kept = {name: value for name, value in metrics.items() if name in _REPORTED or "seconds/" in name}
    # With carry-over, a step may train on more tokens than it sampled. Those do not count.
    tokens = min(completions * metrics["completion_length"], metrics["sampled_tokens"])
    return {"completion_tokens_per_s": tokens / metrics["seconds/step"], **kept}


def _planned(recipe: Recipe, family: Family) -> dict[str, float]:
    if not (gpu := find_gpu(device_name())):
        return {}
    phases = gpu_phases(recipe, family, usual_workload(recipe, family), gpu.memory_gib)
    return {name: total(phases[name]) for name in ("generate", "train")}


class _FirstSave(Saves):
    def is_due(self, step: int) -> bool:
        return step == 1


class _Peaks:
    """Stands between the loop and the engine, and keeps each phase's peak memory, in and outside torch."""

    def __init__(self, engine: Engine) -> None:
        self.shares_weights, self.generate, self.stream = (
            engine.shares_weights,
            engine.generate,
            engine.stream,
        )
        self.refit, self.wake = engine.refit, engine.wake
        self.gib, self._memory = {"generate": 0.0, "train": 0.0}, GpuMemory()
        self.history: list[Mapping[str, float]] = []
        self.stop_after = 0

    def sleep(self) -> None:
        """Note the peak of sampling, which the loop has just ended."""
        self.gib["generate"] = max(self.gib["generate"], self._memory.peak + self._memory.outside_torch)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        peak = metrics.get("peak_memory_gib", 0) + GpuMemory().outside_torch
        self.gib["train"] = max(self.gib["train"], peak)
        print(f"step {step}: {dict(metrics)}", file=sys.stderr, flush=True)
        self._memory = GpuMemory()
        self.history.append(metrics)
        if step == self.stop_after:
            raise Enough

    def log_samples(self, *_: object) -> None: ...
