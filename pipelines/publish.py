"""Copies `recipe.model` to its published location. The result keeps the card and the checksums."""

from collections.abc import Mapping
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.core.publishing.location import Location
from omnigrpo.core.results.manifest import Manifest
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import PublishSpec, Summary
from omnigrpo.infra.mlflow.model_uris import location
from omnigrpo.pipelines.harness import check_model, run_job


def main(spec: PublishSpec, journal: Journal) -> Summary:
    journal.progress(0, note="hashing")
    model = resolve_model(spec.recipe.model).weights_folder()
    files, manifest = bundle(model, spec.card, spec.inputs, spec.out, spec.lineage, spec.verification)
    check_model(spec)  # what is copied must then match these hashes
    journal.progress(0, note="copying, then reading back")
    put_with_retries(location(spec.uri), files, manifest)
    return {"uri": spec.uri, "key": manifest.key, "content": manifest.content}


@retry(
    retry=retry_if_exception_type(ConnectionError),
    stop=stop_after_attempt(9),
    wait=wait_exponential(max=60),
    before_sleep=lambda state: print(state.outcome and state.outcome.exception(), flush=True),
    reraise=True,
)
def put_with_retries(place: Location, files: Mapping[str, Path], manifest: Manifest) -> None:
    """Upload the model, retrying for three minutes so that a short outage does not fail a night's work."""
    place.put(files, manifest)


if __name__ == "__main__":
    run_job(main, PublishSpec)
