"""The format of a verification card, and reading and writing its YAML file."""

import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic_core import ErrorDetails

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.yaml_text import parse_yaml
from omnigrpo.core.results.files import write_whole

FORMAT_VERSION = 1
_HEADER = "# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.\n"

Workflow = Literal[
    "convert", "round_trip", "forward_parity", "train", "resume", "long_context", "evaluate", "serve"
]
WORKFLOWS: tuple[Workflow, ...] = get_args(Workflow)
Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
Commit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}$")]
Text = Annotated[str, StringConstraints(min_length=1)]

type Metrics = dict[str, int | float]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Unverified(Strict):
    status: Literal["unverified"]


class Unsupported(Strict):
    status: Literal["unsupported"]
    reason: Text


class Verified(Strict):
    status: Literal["verified"]
    command: Text
    recipe: Name  # a key of the card's `recipes`
    commit: Commit
    date: datetime.date  # in UTC
    model_revision: Text
    image: Text | None  # None outside a container
    software: Text
    device: Text
    gpus: int = Field(ge=0)
    metrics: Metrics


Item = Annotated[Unverified | Unsupported | Verified, Field(discriminator="status")]


class RecipeAsRun(Strict):
    name: Name
    overrides: list[str]
    convergence: dict[str, Any]  # by dotted key


class Setup(Strict):
    """One recipe on one kind of hardware. One run verifies all of its items."""

    title: Text
    hardware: Text  # CPU, a GPU's name or an architecture
    recipe: Name  # the name of a shipped recipe
    overrides: list[str] = []
    library_only: bool = False
    random_weights: bool = False  # of the model's shape, in place of its own
    note: str = ""
    items: dict[Workflow, Item] = Field(min_length=1)

    @property
    def verifiable(self) -> list[Workflow]:
        return [workflow for workflow, item in self.items.items() if item.status != "unsupported"]

    @property
    def verified(self) -> dict[Workflow, Verified]:
        return {workflow: item for workflow, item in self.items.items() if isinstance(item, Verified)}

    @property
    def metrics(self) -> dict[Workflow, Metrics]:
        return {workflow: item.metrics for workflow, item in self.verified.items()}


class VerificationCard(Strict):
    format_version: int
    title: Text
    model: Text  # as `model.source` names it
    summary: Text
    setups: dict[Name, Setup] = Field(min_length=1)
    recipes: dict[Name, RecipeAsRun] = {}


def read_card(file: Path) -> VerificationCard:
    problems: list[str] = []
    try:
        parse_yaml(text := file.read_bytes(), problems)
        values = yaml.safe_load(text)
    except (OSError, UserError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"The verification card {file} cannot be read: {error}") from None
    if problems:
        raise UserError("\n  - ".join([f"The verification card {file} cannot be used:", *problems]))
    return validated(VerificationCard, values, f"The verification card {file}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Write no YAML aliases: with a shared date, removing a run's first item would break the others."""
        return True


def write_card(card: VerificationCard, file: Path) -> None:
    values = card.model_dump(exclude_defaults=True)
    text = yaml.dump(
        values, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
    )
    write_whole(file, _HEADER + text)


def validated[T: BaseModel](kind: type[T], values: Any, subject: str) -> T:
    """Parse a verification card or a record, after checking the format version that the two share."""
    version = values.get("format_version") if isinstance(values, dict) else None
    if version is None:
        raise UserError(f"{subject} has no format_version. Check that it is the right file, and is whole.")
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        newer = isinstance(version, int) and version > FORMAT_VERSION
        remedy = "Upgrade omnigrpo." if newer else "Check that it is the right file."
        raise UserError(f"{subject} has format_version {version!r}, not {FORMAT_VERSION}. {remedy}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, it['loc']))}: {_complaint(it)}" for it in error.errors()]
        raise UserError("\n  - ".join([f"{subject} cannot be used:", *problems])) from None


def _complaint(details: ErrorDetails) -> str:
    match details["type"], details["input"]:
        case "missing", _:
            return "this key is required"
        case "extra_forbidden", _:
            return "no such key here; remove it"
        case _, None:
            return "it has no value; give it one"
        case kind, value if kind.startswith("date_"):
            return f"write it as YYYY-MM-DD, not {value}"
        case _, dict() | list():
            return details["msg"]
    return f"{details['msg'].removeprefix('Input ')}, not {details['input']!r}"
