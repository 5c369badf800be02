"""Converts `recipe.model` from Hugging Face's format to our Megatron checkpoint."""

from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.verification.parity import check_parity
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Spec, Summary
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
