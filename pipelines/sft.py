"""Warms the converted model up on the rows' targets, from the newest save of the same warm-up."""

from functools import partial

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.guards import MetricsHistory, StallAlarm
from omnigrpo.core.training.sft import SupervisedSource, rows_left_out, run_sft, sft_summary
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Summary, TrainSpec
from omnigrpo.pipelines.harness import run_job
from omnigrpo.pipelines.resumable import ResumableRun
from omnigrpo.pipelines.workers.launch import start_sft_workers


def main(spec: TrainSpec, journal: Journal) -> Summary:
    with Saves(spec.checkpoints, spec.recipe.for_sft().train).locked() as saves:
        run = ResumableRun(spec, saves, journal)
        start, end = run.complete(partial(_warm_up, run))
    return {"steps": end.step, "resumed_from": start.step, **sft_summary(end)}


def _warm_up(run: ResumableRun, start: TrainingState) -> TrainingState:
    recipe, checkpoint = run.spec.recipe.for_sft(), Checkpoint(run.spec.checkpoint)
    checkpoint.family.check_layout(recipe.train.parallel, recipe.trainer_ranks)
    run.journal.progress(start.step, recipe.train.steps, "starting the trainer")
    processor = Processor(checkpoint.metadata_folder, recipe.model)
    source = SupervisedSource(recipe, PreparedData(run.spec.data).train, processor)
    source.draw(start.buffer)  # so that data without a target is refused before the model is loaded
    save = run.saves.path(start.step) if start.step else None
    with StallAlarm(recipe.train.watchdog.stall_minutes) as alarm:
        alarm.reset("the start", extra_seconds=recipe.cluster.wait_seconds)
        with start_sft_workers(recipe, checkpoint, save) as trainer:
            alarm.reset("the trainer started")
            reporter = run.reporter(start, alarm, _describe)
            return run_sft(trainer, source, run.saves, reporter, start, run.should_pause)


def _describe(history: MetricsHistory) -> str:
    return f"loss {history[-1]['loss']:.3f}, {rows_left_out(history)} rows left out"


if __name__ == "__main__":
    run_job(main, TrainSpec)
