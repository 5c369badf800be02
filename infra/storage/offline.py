"""Fetches a job's inputs onto shared storage, for nodes that reach neither the hub nor S3."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data import synthetic
from omnigrpo.core.data.source import Remote, open_source
from omnigrpo.core.families.registry import RANDOM_PREFIX
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.storage.s3 import S3Remote

OFFLINE = {"HF_HUB_OFFLINE": "1"}  # for the job
MIRRORS = "mirrors.json"  # in the job's folder

_READ_WEIGHTS = ("ask", "convert", "evaluate", "probe", "publish")


def fetch_inputs(stage: str, job_folder: Path) -> None:
    recipe = Recipe.model_validate(JobFolder(job_folder).spec_values()["recipe"])
    if stage in ("prepare", *_READ_WEIGHTS) and not recipe.model.source.startswith(RANDOM_PREFIX):
        model = resolve_model(recipe.model)
        model.metadata_folder()
        if stage in _READ_WEIGHTS:
            model.weights_folder()
    if stage == "prepare":
        _fetch_data(recipe, job_folder)


def uploads(stage: str, job_folder: Path) -> bool:
    """Return whether the job writes to a bucket, which only the flow's host can do."""
    return stage == "publish" and JobFolder(job_folder).spec_values()["uri"].startswith("s3://")


def data_remote(job_folder: Path) -> Remote:
    """Return the job's view of S3: the flow's mirrors, if it made any. Each prefix is fetched once."""
    file = job_folder / MIRRORS
    return _Mirrors(json.loads(file.read_bytes())["folders"]) if file.exists() else _Mirrors()


def _fetch_data(recipe: Recipe, job_folder: Path) -> None:
    data, mirrors = recipe.data, _Mirrors()
    with tempfile.TemporaryDirectory() as scratch:
        for source in {data.source, *data.mix, *data.held_out.values()} - {synthetic.SOURCE}:
            if not Path(source).exists():
                open_source(source, data, mirrors, Path(scratch))
    (job_folder / MIRRORS).write_text(json.dumps({"format_version": 1, "folders": mirrors.folders}))


@dataclass
class _Mirrors(S3Remote):
    folders: dict[str, str] = field(default_factory=dict)

    def identity(self, uri: str) -> str:
        """Return the mirrored copy's digest, which is its folder's name, even if the bucket has changed."""
        return self.fetch(uri).name

    def fetch(self, uri: str) -> Path:
        if uri not in self.folders:
            self.folders[uri] = str(super().fetch(uri))
        return Path(self.folders[uri])
