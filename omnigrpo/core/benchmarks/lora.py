"""Times whole GRPO steps of `omni-clevr-lora-1g` on ragged completions, and measures their memory.

After a short first step and a save, the second step runs from that save with router replay and without. Both
sample the same tokens, so the two times differ only by replay, and the two TMPEs only by its effect.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from omnigrpo.core.benchmarks import step_workload
from omnigrpo.core.benchmarks.measuring import GpuMemory, device_name, seconds_of
from omnigrpo.core.benchmarks.subject import load_processor
from omnigrpo.core.checkpoints.random_models import RandomCheckpoint
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group
from omnigrpo.core.hardware import GIB, find_gpu
from omnigrpo.core.planning.memory import gpu_phases, total
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import RolloutSource
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import run_grpo

_STOP_SHARE = 1024  # one token in so many ends a completion, which gives a mean of about 870 within 2,048
_FILLER = " Count with care."  # brings a prompt to about 360 tokens
_REPORTED = (
    "prompt_length",
    "completion_length",
    "teaching_groups_share",
    "tmpe",
    "router_mismatch_share",
    "grad_norm",
)


def run(
    model: str = "random:omni-30b",
    prompts: PositiveInt = 32,
    new_tokens: PositiveInt = 2048,
    repeats: PositiveInt = 1,
    recompute: bool | None = None,
    without_replay: bool = True,
) -> dict[str, Any]:
    """`recompute` is by default what the recipe takes for this GPU."""
    processor, recipe = load_processor(model), _recipe(model, prompts, new_tokens, recompute)
    vocab = processor.family.language.vocab
    processor.stop_token_ids = tuple(range(vocab // 2, vocab // 2 + max(vocab // _STOP_SHARE, 1)))
    rows = step_workload.examples_of(step_workload.clevr_sized_images(2 * prompts))
    rows = [replace(row, question=row.question + _FILLER) for row in rows]
    trainer = start_trainer(recipe, RandomCheckpoint(resolve_model(recipe.model).metadata_folder()))
    peaks = _Peaks(engine_on(trainer, processor, recipe.generation))
    steps: dict[str, list[dict[str, float]]] = {"replay": [], "no_replay": []}
    with tempfile.TemporaryDirectory() as scratch, Grader(recipe.rewards, False) as grader:

        def train(changes: dict[str, Any], state: TrainingState) -> TrainingState:
            own = changed(recipe, changes)
            source, saves = (
                RolloutSource(own, rows, {}, processor, grader),
                _FirstSave(Path(scratch), own.train),
            )
            return run_grpo(peaks, trainer, source, saves, peaks, state)

        first = train({"train.steps": 1, "train.prompts_per_step": max(prompts // 8, 1)}, TrainingState())
        save = Saves(Path(scratch), recipe.train).path(1)
        save_gib = sum(file.stat().st_size for file in save.rglob("*")) / GIB
        for name in [*steps][: 1 + without_replay] * repeats:
            resume_s = seconds_of(lambda: trainer.resume(save))
            metrics = train({"train.router_replay": name == "replay"}, first).history[-1]
            steps[name].append(_report(metrics, prompts * recipe.train.group_size))
    return {
        "device": device_name(),
        "recompute": recipe.train.recompute,
        "steps": steps,
        "save_gib": save_gib,
        "resume_s": resume_s,
        "peak_gib": peaks.gib,
        "planned_gib": _planned(recipe, processor.family),
    }


def _recipe(model: str, prompts: int, new_tokens: int, recompute: bool | None) -> Recipe:
    gpu = find_gpu(device_name())
    overrides = [
        f"model={{source: '{model}'}}",
        f"rewards={{answer_format: bare, weights: {{'{step_workload.__name__}:scattered_reward': 1}}}}",
        f"generation.max_new_tokens={new_tokens}",
        f"train.prompts_per_step={prompts}",
        "train.steps=2",
        "train.mismatch.limit=1e30",  # without replay, random weights would lose most completions
        f"cluster.gpu={gpu.name}" if gpu else "cluster={}",
    ]
    overrides += [] if torch.cuda.is_available() else ["train.precision=fp32"]
    return load_recipe(
        "omni-clevr-lora-1g", overrides + [f"train.recompute={recompute}"] * (recompute is not None)
    )


def _report(metrics: Mapping[str, float], completions: int) -> dict[str, float]:
    kept = {name: value for name, value in metrics.items() if name in _REPORTED or "seconds/" in name}
    tokens = completions * metrics["completion_length"]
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
        self.shares_weights, self._generate = engine.shares_weights, engine.generate
        self.refit, self.sleep, self.wake = engine.refit, engine.sleep, engine.wake
        self.gib = {"generate": 0.0, "train": 0.0}

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        memory = GpuMemory()
        groups = self._generate(requests, sampling)
        self.gib["generate"] = max(self.gib["generate"], memory.peak + memory.outside_torch)
        return groups

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        peak = metrics.get("peak_memory_gib", 0) + GpuMemory().outside_torch
        self.gib["train"] = max(self.gib["train"], peak)
        print(f"step {step}: {dict(metrics)}", file=sys.stderr, flush=True)

    def log_samples(self, *_: object) -> None: ...
