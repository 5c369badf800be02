"""Copies `recipe.model` to where others can take it. The result keeps the card and the checksums."""

from omnigrpo.core.models.source import resolve_model
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.published import location
from omnigrpo.infra.specs import PublishSpec, Summary
from omnigrpo.pipelines.harness import run_job


def main(spec: PublishSpec, journal: Journal) -> Summary:
    journal.progress(0, note="hashing")
    model = resolve_model(spec.recipe.model).weights_folder()
    files, manifest = bundle(model, spec.card, spec.inputs, spec.out, spec.lineage)
    journal.progress(0, note="copying, then reading back")
    location(spec.uri).put(files, manifest)
    return {"uri": spec.uri, "key": manifest.key, "content": manifest.content}


if __name__ == "__main__":
    run_job(main, PublishSpec)
