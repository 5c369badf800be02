"""Scores `recipe.model` on the held-out sets."""

from functools import partial

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.evaluation.method import prompt_form
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.rewards.grader import FailureWatch, Grader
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
        Grader(recipe.rewards, processor.opens_thinking, spec.reward_code) as grader,
    ):
        report = partial(_report, journal, alarm)
        evaluation = evaluate(
            engine, processor, grader, sets, recipe.evaluate, generation.max_new_tokens, report
        )
    grades = [grade for result in evaluation.sets.values() for grade in result.grades]
    FailureWatch(recipe.rewards).check(grades, "to the held-out rows")
    evaluation.save(spec.out)
    return {
        "accuracy": evaluation.accuracy,
        "n": evaluation.n,
        "interval": list(evaluation.interval),
        "engine": generation.chosen_engine,
        "prompt_form": prompt_form(processor),
        "notes": evaluation.notes,
    }


def _report(journal: Journal, alarm: StallAlarm, done: int, total: int) -> None:
    alarm.reset(f"row {done}")
    journal.progress(done, total)


if __name__ == "__main__":
    run_job(main, EvaluateSpec)
