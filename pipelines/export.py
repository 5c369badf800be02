"""Exports our checkpoint as a Hugging Face folder."""

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.publishing.defaults import write_defaults
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import ExportSpec, Summary
from omnigrpo.pipelines.harness import run_job


def main(spec: ExportSpec, journal: Journal) -> Summary:
    journal.progress(0, note="writing safetensors")
    tensors = export(spec.checkpoint, spec.out)
    if spec.prompted_as:
        write_defaults(spec.out, spec.prompted_as)
    return {"tensors": tensors}


if __name__ == "__main__":
    run_job(main, ExportSpec)
