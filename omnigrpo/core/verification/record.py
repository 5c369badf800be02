"""What one verification saw, before it is judged. MLflow and the library-only runner both give this."""

import datetime
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.card import FORMAT_VERSION, Metrics, Workflow, validated

type Curves = dict[str, list[tuple[int, float]]]  # by a step's metric: (step, value)


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    card: str
    setup: str
    recipe: str
    overrides: list[str]
    convergence: dict[str, Any]
    library_hash: str
    date: datetime.date
    model_revision: str
    image: str | None = None
    software: str = ""
    device: str = ""
    figures: dict[Workflow, Metrics] = {}  # of the workflows that do not train
    curves: Curves = {}
    resumed_from: int = 0
    resumed_curves: Curves = {}
    failures: dict[Workflow, str] = {}

    def fail(self, workflows: list[Workflow], error: Exception) -> None:
        reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        self.failures |= {workflow: reason for workflow in workflows if workflow not in self.figures}


def read_record(file: Path) -> Record:
    try:
        values = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"The record {file} cannot be read: {error}. Give what `python -m omnigrpo.core.cards` wrote."
        ) from None
    return validated(Record, values, f"The record {file}")
