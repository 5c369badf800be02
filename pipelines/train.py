"""Trains the converted model with GRPO, from the newest save of the same run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.models.layout import check_layout
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.tracking import SampleRollout
from omnigrpo.core.training.health import training_notes
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.core.training.rollouts import Rollouts
from omnigrpo.core.training.saves import Progress, Saves
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.placement import reserve_slots
from omnigrpo.infra.specs import Summary, TrainSpec
from omnigrpo.pipelines.actors.engine import EngineFleet
from omnigrpo.pipelines.actors.trainer import TrainerFleet
from omnigrpo.pipelines.harness import run_job


def main(spec: TrainSpec, journal: Journal) -> Summary:
    settings = spec.recipe.train
    with Saves(spec.checkpoints, settings).locked() as saves:
        progress = saves.newest()
        resumed_from = progress.step
        if not journal.size:  # an extended run tells its earlier steps too
            for step, metrics in enumerate(progress.history, start=1):
                journal.log_metrics(step, metrics)
        if progress.step < settings.steps:
            progress = _train(spec, saves, progress, journal)
        saves.copy_weights(progress.step, spec.out)
        best = [str(saves.path(step)) for step in saves.best_steps(progress)]
    notes = training_notes(progress.history) + [
        f"Kept as a best-validated checkpoint: {path}" for path in best
    ]
    return {"steps": progress.step, "resumed_from": resumed_from, "best_checkpoints": best, "notes": notes}


def _train(spec: TrainSpec, saves: Saves, start: Progress, journal: Journal) -> Progress:
    recipe, checkpoint, data = spec.recipe, Checkpoint(spec.checkpoint), PreparedData(spec.data)
    check_layout(checkpoint.family, recipe.train.parallel, recipe.cluster.world_size)
    processor = Processor(checkpoint.metadata_folder, recipe.model)
    journal.progress(start.step, recipe.train.steps, "starting the trainer and vLLM")
    with (
        Grader(recipe.rewards, processor.opens_thinking) as grader,
        _fleets(recipe, checkpoint, saves.path(start.step) if start.step else None) as (engine, trainer),
    ):
        rollouts = Rollouts(recipe, data.train, data.held_out, processor, grader)
        return run_grpo(engine, trainer, rollouts, saves, _Reporter(journal, recipe.train.steps), start)


@contextmanager
def _fleets(
    recipe: Recipe, checkpoint: Checkpoint, save: Path | None
) -> Iterator[tuple[EngineFleet, TrainerFleet]]:
    if not ray.is_initialized():
        ray.init()
    with reserve_slots(recipe.cluster) as slots:
        engine = EngineFleet(slots, recipe, checkpoint.metadata_folder)
        try:
            if recipe.cluster.gpus_per_node:
                engine.wait()  # vLLM sizes its cache from free memory, which the trainer is about to take
            trainer = TrainerFleet(slots, recipe, checkpoint.folder, save)
            trainer.wait()
            engine.wait()
            yield engine, trainer
        finally:
            for actor in engine.actors:  # the trainer's end with their slots
                ray.kill(actor)


@dataclass(frozen=True)
class _Reporter:
    """The journal, with a progress bar and a line in the job's log for each step."""

    journal: Journal
    steps: int

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.journal.log_metrics(step, metrics)
        note = "reward {reward:.2f}, TMPE {tmpe:.3f}, {seconds/step:.1f} s a step".format_map(metrics)
        self.journal.progress(step, self.steps, note)
        print(f"step {step}/{self.steps}: {note}", flush=True)

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None:
        self.journal.log_samples(step, samples)


if __name__ == "__main__":
    run_job(main, TrainSpec)
