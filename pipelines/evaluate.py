"""Scores `recipe.model` on the held-out sets, with vLLM."""

from contextlib import closing

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.generation.engines import start_engine
from omnigrpo.core.models.source import resolve_model
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.specs import EvaluateSpec, Summary
from omnigrpo.pipelines.harness import run_job


def main(spec: EvaluateSpec, journal: Journal) -> Summary:
    recipe = spec.recipe
    journal.progress(0, note="starting vLLM")
    folder = resolve_model(recipe.model).weights_folder()
    with (
        closing(start_engine(folder, recipe)) as engine,
        Grader(recipe.rewards, engine.processor.opens_thinking) as grader,
    ):
        sets = PreparedData(spec.data).held_out
        evaluation = evaluate(
            engine,
            engine.processor,
            grader,
            sets,
            recipe.evaluate,
            recipe.generation.max_new_tokens,
            journal.progress,
        )
    evaluation.save(spec.out)
    return {"accuracy": evaluation.accuracy, "n": evaluation.n, "interval": list(evaluation.interval)}


if __name__ == "__main__":
    run_job(main, EvaluateSpec)
