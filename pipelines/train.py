"""Trains the converted or warmed-up model with GRPO, from the newest save of the same run."""

from contextlib import ExitStack
from functools import partial

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.layers.coverage import precision_notes
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.guards import (
    MetricsHistory,
    StallAlarm,
    health_problems,
    median_tmpe,
    training_notes,
)
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Summary, TrainSpec
from omnigrpo.infra.storage.paces import record_pace
from omnigrpo.pipelines.harness import run_job
from omnigrpo.pipelines.resumable import ResumableRun
from omnigrpo.pipelines.workers.images import share_image
from omnigrpo.pipelines.workers.launch import start_workers


def main(spec: TrainSpec, journal: Journal) -> Summary:
    settings = spec.recipe.train
    with Saves(spec.checkpoints, settings, spec.recipe.metric.name).locked() as saves:
        run = ResumableRun(spec, saves, journal)
        start, end = run.complete(partial(_train, run))
        best = [str(saves.path(step)) for step in saves.best_steps(end)]
    return {
        "steps": end.step,
        "engine": spec.recipe.generation.chosen_engine,
        "resumed_from": start.step,
        "next_row": settings.first_row + end.buffer.rows_drawn,
        "best_checkpoints": best,
        "median_tmpe": median_tmpe(end.history),
        "health_problems": health_problems(end.history, settings),
        "notes": training_notes(end.history)
        + precision_notes(Checkpoint(spec.checkpoint).family.language, settings)
        + [f"Kept as a best-validated checkpoint: {path}" for path in best],
    }


def _train(run: ResumableRun, start: TrainingState) -> TrainingState:
    spec, saves = run.spec, run.saves
    recipe, checkpoint, data = spec.recipe, Checkpoint(spec.checkpoint), PreparedData(spec.data)
    checkpoint.family.check_layout(recipe.train.parallel, recipe.trainer_ranks)
    processor = Processor(checkpoint.metadata_folder, recipe.model)
    run.journal.progress(
        start.step,
        recipe.train.steps,
        f"starting the trainer and the {recipe.generation.chosen_engine} engine",
    )
    with StallAlarm(recipe.train.watchdog.stall_minutes) as alarm, ExitStack() as stack:
        also = recipe.metric.reward if recipe.train.validation.every else None
        grader = stack.enter_context(Grader(recipe.rewards, processor.opens_thinking, spec.reward_code, also))
        save = saves.path(start.step) if start.step else None
        alarm.reset("the start", extra_seconds=recipe.cluster.wait_seconds)  # waiting for nodes is no stall
        engine, trainer = stack.enter_context(start_workers(recipe, checkpoint, save))
        alarm.reset("the trainer and the engine started")
        share = partial(share_image, recipe.train.precision)
        source = RolloutSource(recipe, data.train, data.held_out, processor, grader, share)
        reporter = run.reporter(start, alarm, _describe)
        end = run_grpo(engine, trainer, source, saves, reporter, start, run.should_pause)
    record_pace(
        spec.checkpoints.parent, recipe, checkpoint.family, end.history[start.step :], len(data.train)
    )
    return end


def _describe(history: MetricsHistory) -> str:
    last, failures = history[-1], sum(metrics["grader_failures"] for metrics in history)
    return (
        f"reward {last['reward']:.2f}, accuracy {last['accuracy']:.0%}, {failures:.0f} grader failures, "
        f"TMPE {last['tmpe']:.3f}"
    )


if __name__ == "__main__":
    run_job(main, TrainSpec)
