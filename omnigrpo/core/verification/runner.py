"""Runs a verification in one process, for a machine that has the library but no Ray, Prefect or MLflow."""

import gc
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import convert, export
from omnigrpo.core.checkpoints.random_models import RandomCheckpoint
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.families.registry import RANDOM_PREFIX
from omnigrpo.core.model.process_groups import join_world
from omnigrpo.core.planning.conversion import granted_memory
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.tracking import SampleRollout
from omnigrpo.core.training.checkpoint_trainer import engine_on, start_trainer
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.core.verification.card import Workflow
from omnigrpo.core.verification.judging import CURVES
from omnigrpo.core.verification.parity import check_parity
from omnigrpo.core.verification.probes import check_round_trip, describe_machine
from omnigrpo.core.verification.record import Curves, VerificationRecord, Verifier
from omnigrpo.core.verification.setup import TRAINING, Verification, gpus_of, require_hardware


class LibraryVerifier(Verifier):
    def __init__(self, verification: Verification, scratch: Path, file: Path) -> None:
        recipe = verification.recipe
        machine = describe_machine(recipe)
        if gpus_of(recipe):
            require_hardware(verification.setup, machine["device"])
        engines = {recipe.generation.engine, recipe.for_evaluation().generation.engine}
        if recipe.trainer_ranks > 1 or join_world() > 1 or engines != {"megatron"}:
            raise UserError("This runs on one rank, with generation.engine=megatron. Use `omnigrpo verify`.")
        self._model, self._scratch = resolve_model(recipe.model), scratch
        self._checkpoint = scratch / "checkpoint"
        super().__init__(verification, self._model, file)
        self.record.device, self.record.software = machine["device"], machine["software"]

    def run(self) -> VerificationRecord:
        self.save()
        if self.attempt(self._convert, *self._verification.setup.verifiable):
            self.attempt(self._round_trip, "round_trip")
            self.attempt(self._parity, "forward_parity")
            if self.attempt(self._train, *TRAINING, "evaluate"):
                self.attempt(self._resume, "resume")
        return self.record

    def attempt(self, work: Callable[[], None], *needed_by: Workflow) -> bool:
        started, succeeded = time.monotonic(), super().attempt(work, *needed_by)
        if self._verification.wanted(*needed_by):
            gc.collect()
            torch.cuda.empty_cache()
            print(f"{work.__name__.strip('_')}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        return succeeded

    def _failure_reason(self, error: Exception) -> str:
        traceback.print_exception(error)
        return super()._failure_reason(error)

    def _convert(self) -> None:
        recipe, needs_files = (
            self._recipe,
            self._verification.wanted("convert", "round_trip", "forward_parity"),
        )
        if recipe.train.lora and recipe.model.source.startswith(RANDOM_PREFIX) and not needs_files:
            self._start: Checkpoint = RandomCheckpoint(self._model.metadata_folder())
            return
        self._checkpoint.mkdir()
        self.record.figures["convert"] = {"tensors": convert(self._model, self._checkpoint)}
        self._start = Checkpoint(self._checkpoint)

    def _round_trip(self) -> None:
        try:
            export(self._checkpoint, exported := self._scratch / "export")
            self.record.figures["round_trip"] = check_round_trip(self._model.weights_folder(), exported)
        finally:
            shutil.rmtree(self._scratch / "export", ignore_errors=True)

    def _parity(self) -> None:
        gap = check_parity(self._model, self._checkpoint, granted_memory(self._recipe.cluster))
        self.record.figures["forward_parity"] = {"logprob_gap": gap}

    def _train(self) -> None:
        recipe = self._recipe
        prepare(recipe, self._scratch / "data")
        trainer, saves = start_trainer(recipe, self._start), self._saves()
        with self._rollouts() as rollouts, saves.locked():
            engine = engine_on(trainer, rollouts.processor, recipe.generation)
            run_grpo(engine, trainer, rollouts, saves, _Sink(self.record.curves), TrainingState())
            self.save()

            def evaluating() -> None:
                sets, longest = rollouts.held_out, recipe.generation.max_new_tokens
                scored = evaluate(engine, rollouts.processor, rollouts.grader, sets, recipe.evaluate, longest)
                self.record.figures["evaluate"] = {"accuracy": scored.accuracy, "rows": scored.n}

            self.attempt(evaluating, "evaluate")

    def _resume(self) -> None:
        saves, sink = self._saves(), _Sink(self.record.resumed_curves)
        if not (start := saves.newest()).step:
            return
        for step, metrics in enumerate(start.history, start=1):
            sink.add(step, metrics)
        trainer = start_trainer(self._recipe, self._start)
        trainer.resume(saves.path(start.step))
        self.record.resumed_from = start.step
        with self._rollouts() as rollouts:
            engine = engine_on(trainer, rollouts.processor, self._recipe.generation)
            run_grpo(engine, trainer, rollouts, saves, sink, start)

    def _saves(self) -> "_OneSave":
        saves, train = _OneSave(self._scratch / "saves", self._recipe.train), self._recipe.train
        if self._verification.wanted("resume"):
            saves.step = (train.steps - 1) // train.checkpoints.every * train.checkpoints.every
        return saves

    @contextmanager
    def _rollouts(self) -> Iterator[RolloutSource]:
        processor = Processor(self._start.metadata_folder, self._recipe.model)
        data = PreparedData(self._scratch / "data")
        with Grader(
            self._recipe.rewards, processor.opens_thinking, also=self._recipe.metric.reward
        ) as grader:
            yield RolloutSource(self._recipe, data.train, data.held_out, processor, grader)


class _OneSave(Saves):
    """Writes only the checkpoint that `resume` needs, as each takes 14 bytes per trained parameter."""

    step = 0

    def is_due(self, step: int) -> bool:
        return step == self.step


@dataclass(frozen=True)
class _Sink:
    curves: Curves

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in metrics.keys() & CURVES:
            self.curves.setdefault(name, []).append((step, metrics[name]))

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.add(step, metrics)
        note = "reward {reward:.3f}, TMPE {tmpe:.3f}, gradient norm {grad_norm:.3g}, {seconds/step:.1f} s"
        print(f"step {step}: {note.format_map(metrics)}", file=sys.stderr, flush=True)

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None:
        """Drop the samples, which a record does not keep."""
