"""Scores `recipe.model` on the held-out sets."""

import time
from statistics import fmean

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.evaluation.method import prompt_form
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.rewards.grader import FailureWatch, Grade, Grader
from omnigrpo.core.tracking import time_left
from omnigrpo.core.training.guards import StallAlarm
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import EvaluateSpec, Summary
from omnigrpo.pipelines.harness import run_job
from omnigrpo.pipelines.workers.launch import start_evaluator


def main(spec: EvaluateSpec, journal: Journal) -> Summary:
    recipe = spec.recipe.for_evaluation()
    generation = recipe.generation
    journal.progress(0, note=f"starting the {generation.chosen_engine} engine")
    folder, sets = resolve_model(recipe.model).weights_folder(), PreparedData(spec.data).held_out
    processor = Processor(folder, recipe.model)
    with (
        StallAlarm(recipe.train.watchdog.stall_minutes) as alarm,
        start_evaluator(folder, recipe) as engine,
        Grader(recipe.rewards, processor.opens_thinking, spec.reward_code, recipe.metric.reward) as grader,
    ):
        report = _Reporter(journal, alarm)
        evaluation = evaluate(
            engine,
            processor,
            grader,
            sets,
            recipe.evaluate,
            generation.max_new_tokens,
            report.progress,
            report.grades.extend,
        )
    FailureWatch(recipe.rewards, recipe.metric.reward).check(report.grades, "to the held-out rows")
    evaluation.save(spec.out)
    return evaluation.summary() | {
        "engine": generation.chosen_engine,
        "prompt_form": prompt_form(processor),
        "notes": evaluation.notes,
    }


class _Reporter:
    def __init__(self, journal: Journal, alarm: StallAlarm) -> None:
        self.grades: list[Grade] = []
        self._journal, self._alarm, self._started = journal, alarm, time.monotonic()

    def progress(self, done: int, total: int) -> None:
        self._alarm.reset(f"row {done}")
        left = time_left((time.monotonic() - self._started) * (total - done) / done)
        accuracy, failures = fmean(it.correct for it in self.grades), sum(it.failed for it in self.grades)
        self._journal.progress(done, total, f"{left}, accuracy {accuracy:.0%}, {failures} grader failures")


if __name__ == "__main__":
    run_job(main, EvaluateSpec)
