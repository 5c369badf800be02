"""Trains the converted model with GRPO, from the newest save of the same run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.layers.coverage import precision_notes
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.buffer import RolloutSource
from omnigrpo.core.tracking import SampleRollout, time_left
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.guards import StallAlarm, health_problems, median_tmpe, training_notes
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Summary, TrainSpec
from omnigrpo.pipelines.harness import Paused, run_job
from omnigrpo.pipelines.workers.launch import start_workers

_STEPS_FOR_THE_PACE = 10


def main(spec: TrainSpec, journal: Journal) -> Summary:
    settings, job = spec.recipe.train, JobFolder(spec.out.parent)
    with Saves(spec.checkpoints, settings, spec.recipe.metric.name).locked() as saves:
        start, end = saves.from_newest(lambda start: (start, _train(spec, saves, start, journal, job)))
        if end.step < settings.steps:
            raise Paused(f"{job.pause_reason()} (after step {end.step} of {settings.steps})")
        saves.copy_weights(end.step, spec.out)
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


def _train(
    spec: TrainSpec, saves: Saves, start: TrainingState, journal: Journal, job: JobFolder
) -> TrainingState:
    """Train from `start`. The ranks check its save as they load it, before anything is logged."""
    if start.step == spec.recipe.train.steps:
        saves.verify(start.step, optimizer=False)  # its weights become the result, and no rank reads them
        _log_earlier_steps(start, journal, is_last=True)
        return start
    recipe, checkpoint, data = spec.recipe, Checkpoint(spec.checkpoint), PreparedData(spec.data)
    checkpoint.family.check_layout(recipe.train.parallel, recipe.trainer_ranks)
    processor = Processor(checkpoint.metadata_folder, recipe.model)
    journal.progress(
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
        _log_earlier_steps(start, journal, is_last=False)
        source = RolloutSource(recipe, data.train, data.held_out, processor, grader)
        reporter = _Reporter(journal, alarm, recipe.train.steps, list(start.history))
        return run_grpo(engine, trainer, source, saves, reporter, start, lambda: bool(job.pause_reason()))


def _log_earlier_steps(start: TrainingState, journal: Journal, is_last: bool) -> None:
    """Log the save's steps if the journal lacks them. Runs of other lengths may have rewritten it."""
    logged = [entry["metrics"] for entry in journal.read_entries()[0] if "metrics" in entry]
    # Later steps go when the next one is logged, if there is a next.
    if (logged if is_last else logged[: start.step]) != list(start.history):
        for step, metrics in enumerate(start.history, start=1):
            journal.log_metrics(step, metrics)


@dataclass(frozen=True)
class _Reporter:
    """Writes each step to the journal, and reports it to the stall alarm, the progress bar and the log."""

    journal: Journal
    alarm: StallAlarm
    steps: int
    history: list[Mapping[str, float]]

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.alarm.reset(f"step {step}")
        self.journal.log_metrics(step, metrics)
        self.history.append(metrics)
        seconds = fmean(it["seconds/step"] for it in self.history[-_STEPS_FOR_THE_PACE:])
        failures = sum(it["grader_failures"] for it in self.history)
        note = (
            f"{time_left(seconds * (self.steps - step))}, reward {metrics['reward']:.2f}, "
            f"accuracy {metrics['accuracy']:.0%}, {failures:.0f} grader failures, "
            f"TMPE {metrics['tmpe']:.3f}, {metrics['seconds/step']:.1f} s a step"
        )
        self.journal.progress(step, self.steps, note)
        print(f"step {step}/{self.steps}: {note}", flush=True)

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None:
        self.journal.log_samples(step, samples)


if __name__ == "__main__":
    run_job(main, TrainSpec)
