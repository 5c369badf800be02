"""What `omnigrpo doctor` tells its job, and what it hears back."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.specs import Spec


class DoctorSpec(Spec):
    """`recipe` is the real one, so that the job is given the folders that its stages would be."""

    rehearsal: Recipe
    config: dict[str, Any]  # the shrunken model's
    paths: dict[str, Path]  # that every node must see, by name
    uri: str | None  # where models are published, if the nodes do that
    mlflow: str | None


class Check(BaseModel):
    step: str
    status: Literal["ok", "warning", "failed"] = "ok"
    node: str | None = None
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.step}{f' on {self.node}' if self.node else ''}: {self.detail}"
