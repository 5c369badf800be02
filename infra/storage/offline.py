"""For nodes that reach neither the hub nor S3: the flow's host fetches first, onto shared storage."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.data import synthetic
from omnigrpo.core.data.source import Remote, open_source
from omnigrpo.core.families.random_configs import RANDOM_PREFIX
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.storage.s3 import S3Remote

OFFLINE = {"HF_HUB_OFFLINE": "1"}  # for the job
MIRRORS = "mirrors.json"  # in the job's folder

_READ_WEIGHTS = ("convert", "evaluate", "publish")


def fetch_inputs(stage: str, job_folder: Path) -> None:
    recipe = Recipe.model_validate(_spec(job_folder)["recipe"])
    if stage in ("prepare", *_READ_WEIGHTS) and not recipe.model.source.startswith(RANDOM_PREFIX):
        model = resolve_model(recipe.model)
        model.metadata_folder()
        if stage in _READ_WEIGHTS:
            model.weights_folder()
    if stage == "prepare":
        _fetch_data(recipe, job_folder)


def uploads(stage: str, job_folder: Path) -> bool:
    """Whether the job's work is to write to a bucket, which only the flow's host can do."""
    return stage == "publish" and _spec(job_folder)["uri"].startswith("s3://")


def data_remote(job_folder: Path) -> Remote:
    """For the job: S3, as the flow's host mirrored it if it did. Each prefix is fetched only once."""
    file = job_folder / MIRRORS
    return _Mirrors(json.loads(file.read_bytes())["folders"]) if file.exists() else _Mirrors()


def _spec(job_folder: Path) -> dict[str, Any]:
    return json.loads((job_folder / "spec.json").read_bytes())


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
        """Return that of the copy that is read, whatever the bucket holds by now. It names the mirror."""
        return self.fetch(uri).name

    def fetch(self, uri: str) -> Path:
        if uri not in self.folders:
            self.folders[uri] = str(super().fetch(uri))
        return Path(self.folders[uri])
