"""The job that runs one probe of a verification: the device, the round trip or `vllm serve`."""

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.verification.probes import check_round_trip, check_serving, describe_machine
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import ProbeSpec, Summary
from omnigrpo.pipelines.harness import run_job


def main(spec: ProbeSpec, journal: Journal) -> Summary:
    if spec.probe == "device":
        return describe_machine(spec.recipe)
    assert spec.checkpoint
    if spec.probe == "round_trip":
        journal.progress(0, note="comparing every tensor")
        metrics = check_round_trip(resolve_model(spec.recipe.model).weights_folder(), spec.checkpoint)
    else:
        journal.progress(0, note="asking `vllm serve`, then transformers")
        metrics = check_serving(spec.checkpoint, spec.recipe)
    journal.log_metrics(0, {f"{spec.probe}/{name}": value for name, value in metrics.items()})
    return metrics


if __name__ == "__main__":
    run_job(main, ProbeSpec)
