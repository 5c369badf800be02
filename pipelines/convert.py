"""Converts `recipe.model` to our checkpoint."""

from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.parity import check_parity
from omnigrpo.core.models.source import resolve_model
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.specs import Spec, Summary
from omnigrpo.pipelines.harness import run_job


def main(spec: Spec, journal: Journal) -> Summary:
    source = resolve_model(spec.recipe.model)
    journal.progress(0, note="fetching the weights")
    source.weights_folder()
    journal.progress(0, note="converting")
    summary: Summary = {"tensors": convert(source, spec.out)}
    if spec.recipe.model.check_parity:
        journal.progress(0, note="comparing logprobs with transformers")
        summary["logprob_gap"] = check_parity(source, spec.out)
    return summary


if __name__ == "__main__":
    run_job(main, Spec)
