"""Times a whole GRPO step (prompts, sampling, rewards, update and weight sync) beside TRL's GRPOTrainer."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from omnigrpo.core.benchmarks.measuring import Enough, device_name, run_isolated, summarise
from omnigrpo.core.benchmarks.step_workload import StepWorkload
from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import OptimizerState
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.engine import Engine, Sampling, Stream
from omnigrpo.core.rollouts.engines.start import start_engine
from omnigrpo.core.rollouts.engines.vllm.options import WITHOUT_NVCC
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import run_grpo

_WARMUP_STEPS = 1


def run(
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    prompts: PositiveInt = 4,
    group_size: PositiveInt = 8,
    new_tokens: PositiveInt = 16,
    steps: PositiveInt = 3,
    threads: PositiveInt = 1,
    precision: Literal["bf16", "fp32"] = "bf16",
    engine: Literal["auto", "vllm", "megatron"] = "auto",
    groups_per_row: PositiveInt = 1,
    peer_recompute: bool = False,
    peer_micro_batch: PositiveInt | None = None,
    optimizer_state: OptimizerState = "fp32",
    peer_vllm: bool = False,
) -> dict[str, Any]:
    """Time both sides. Each trains every weight, and by default has one group in a micro-batch."""
    if find_spec("trl") is None:
        raise UserError(
            "This benchmark runs TRL beside us. Install it with `uv sync --inexact --group bench`."
        )
    source = resolve_model(ModelSettings(source=model))
    folder = source.weights_folder()
    workload = StepWorkload(
        folder,
        prompts,
        group_size,
        new_tokens,
        _WARMUP_STEPS + steps,
        threads,
        precision,
        engine,
        groups_per_row,
        optimizer_state,
    )
    with tempfile.TemporaryDirectory() as scratch:
        convert(source, Path(scratch) / "model")
        ours, our_peak = run_isolated(_time_ours, workload, Path(scratch))
        theirs, their_peak = run_isolated(
            _time_trl, workload, Path(scratch), peer_recompute, peer_micro_batch or group_size, peer_vllm
        )
    sides: dict[str, dict[str, Any]] = {
        "omnigrpo": ours | {"peak_memory_gib": our_peak},
        "trl": theirs | {"peak_memory_gib": their_peak},
    }
    for side in sides.values():
        side |= summarise(side.pop("seconds"), _WARMUP_STEPS)
    return {
        "device": device_name(),
        "speedup": sides["trl"]["median_s"] / sides["omnigrpo"]["median_s"],
        **sides,
    }


class _FixedLength:
    def __init__(self, engine: Engine) -> None:
        self.shares_weights, self._stream = engine.shares_weights, engine.stream
        self.generate, self.refit, self.sleep, self.wake = (
            engine.generate,
            engine.refit,
            engine.sleep,
            engine.wake,
        )

    def stream(self, sampling: Sampling) -> Stream:
        return self._stream(replace(sampling, ignore_stop=True))


@dataclass
class _History:
    steps: int
    metrics: list[Mapping[str, float]] = field(default_factory=list)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.metrics.append(metrics)
        if step == self.steps:
            raise Enough

    def log_samples(self, *_: object) -> None: ...


def _time_ours(workload: StepWorkload, scratch: Path) -> dict[str, Any]:
    """Time the train stage's own loop, trainer and engine, in one process."""
    torch.set_num_threads(workload.threads)
    recipe, history = workload.recipe(), _History(workload.steps)
    own_engine = None if recipe.generation.shares_weights else start_engine(workload.folder, recipe, False)
    if own_engine:
        own_engine.sleep()
    trainer = start_trainer(recipe, scratch / "model")
    engine = own_engine or engine_on(trainer, Processor(workload.folder, recipe.model), recipe.generation)
    with Grader(recipe.rewards, False) as grader, Saves(scratch / "saves", recipe.train).locked() as saves:
        rollouts = RolloutSource(recipe, workload.examples(), {}, engine.processor, grader)
        with suppress(Enough):
            run_grpo(_FixedLength(engine), trainer, rollouts, saves, history, TrainingState())
    last = history.metrics[-1]
    return {
        "engine": recipe.generation.chosen_engine,
        "seconds": [metrics["seconds/step"] for metrics in history.metrics],
        "phases_s": {name: last[f"seconds/{name}"] for name in ("prompts", "generate", "train", "refit")},
        "completion_length": last["completion_length"],
        "teaching_groups_share": min(metrics["teaching_groups_share"] for metrics in history.metrics),
        "tmpe": last["tmpe"],
    }


def _time_trl(workload: StepWorkload, scratch: Path, *options: Any) -> dict[str, Any]:
    os.environ.update(WITHOUT_NVCC)
    from omnigrpo.core.benchmarks.trl_peer import time_trl

    torch.set_num_threads(workload.threads)
    return time_trl(workload, scratch / "trl", *options)
