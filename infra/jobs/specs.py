"""Defines each stage's job spec. Paths are absolute, on storage that every node sees."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from omnigrpo.core.checkpoints.source import ModelPin
from omnigrpo.core.example import Turn
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.snapshot import Snapshot

type Summary = dict[str, Any]  # JSON values


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: Recipe
    out: Path  # empty at the start, and the result if the job succeeds; `manifest.json` is taken
    work: Path  # on the same file system; outlives a failed job, so that the next can resume
    pinned_model: ModelPin | None = None  # a local model, which must not change while the job reads it


class PrepareSpec(Spec):
    pinned_inputs: dict[str, Any] | None = None  # the inputs that the result's key was made from


TRAINING_STAGES = ("sft", "train")  # these take a TrainSpec, and can save, pause and resume


class TrainSpec(Spec):
    checkpoint: Path  # the converted model, or its warm-up
    data: Path  # the prepared data
    checkpoints: Path  # saves to resume from; shared by runs that differ only in their steps
    reward_code: Snapshot | None = None


class ExportSpec(Spec):
    checkpoint: Path
    prompted_as: ModelSettings | None = None  # these become the export's defaults


class EvaluateSpec(Spec):
    """Asks for the scores of `recipe.model`, a Hugging Face folder or hub id."""

    data: Path
    reward_code: Snapshot | None = None


class AskSpec(Spec):
    """Asks `recipe.model`, a Hugging Face folder or hub id, one question."""

    history: tuple[Turn, ...]
    question: str
    images: list[str]  # in base64, as a job may not see the user's files


class PublishSpec(Spec):
    """Asks to publish `recipe.model`, a Hugging Face folder or hub id."""

    uri: str
    card: str
    inputs: dict[str, Any]  # for the published manifest
    lineage: Path | None = None  # a folder, published as `lineage/`
    verification: str | None = None  # the base model's verification card, as JSON


class ProbeSpec(Spec):
    """Asks for a measurement that a verification card needs and no stage makes."""

    probe: Literal["device", "round_trip", "serve"]
    checkpoint: Path | None = None  # an export of `recipe.model`


class DoctorSpec(Spec):
    """Asks for a cluster check. `recipe` is the real one, so the job gets its stages' mounts."""

    rehearsal: Recipe  # the tiny recipe that is run
    config: dict[str, Any]  # the tiny model's config.json
    paths: dict[str, Path]  # the folders that every node must see, by name
    uri: str | None  # where models are published, if the nodes do that
    mlflow: str | None


class Check(BaseModel):
    step: str
    status: Literal["ok", "warning", "failed"] = "ok"
    node: str | None = None
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.step}{f' on {self.node}' if self.node else ''}: {self.detail}"
