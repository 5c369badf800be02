"""Reads the file that `up` and `deploy` take, which lists the form's recipes and the scheduled runs."""

import collections
import zoneinfo
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.keys import explain
from omnigrpo.core.recipes.loading import load_recipe, shipped_recipes
from omnigrpo.core.recipes.section import Section
from omnigrpo.core.recipes.yaml_text import parse_yaml
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.setup import Verification

FORMAT_VERSION = 1


def _usable_recipe(name: str, info: ValidationInfo) -> str:
    """Check a recipe, and return its shipped name or its absolute path: runs start in another folder."""
    if name not in shipped_recipes() and info.context:
        name = str((info.context / Path(name).expanduser()).absolute())
    try:
        load_recipe(name)
    except UserError as error:
        raise ValueError(str(error).replace("\n", "\n  ")) from None
    return name


def _cron(text: str) -> str:
    fields = text.split()
    try:
        if len(fields) != 5:
            raise CronSimError(f"It has {len(fields)} fields")
        CronSim(text, datetime.now(UTC))
    except CronSimError as error:
        raise ValueError(
            f'{error} in {text!r}. Give the five fields of cron in quotes, such as "30 1 * * *"'
        ) from None
    return " ".join(fields)


def _timezone(name: str) -> str:
    if name == "localtime" or name not in zoneinfo.available_timezones():
        raise ValueError(f"give an IANA name such as Europe/Berlin or UTC, not {name!r}")
    return name


RecipeName = Annotated[str, AfterValidator(_usable_recipe)]
Cron = Annotated[str, AfterValidator(_cron)]
Timezone = Annotated[str, AfterValidator(_timezone)]


class Nightly(Section):
    recipe: RecipeName
    timezone: Timezone
    train: Cron | None = None
    evaluate: Cron | None = None
    gpu_hours: float | None = Field(None, gt=0)

    @field_validator("train", "evaluate", "gpu_hours")
    @classmethod
    def _is_not_empty(cls, value: object) -> object:
        if value is None:  # a budget that was left blank must not mean no limit
            raise ValueError("it has no value; give it one, or remove the key")
        return value

    @model_validator(mode="after")
    def _schedules_something(self) -> Self:
        if not (self.train or self.evaluate):
            raise ValueError("give it a `train` or an `evaluate` schedule, or list it under `recipes`")
        return self

    @property
    def name(self) -> str:
        return load_recipe(self.recipe).name


class Verify(Section):
    card: str
    setup: str
    timezone: Timezone
    cron: Cron
    overrides: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _can_be_verified(self) -> Self:
        try:
            Verification.of(Checkout(), self.card, self.setup, self.overrides).require_the_flow()
        except UserError as error:
            raise ValueError(str(error).replace("\n", "\n  ")) from None
        return self

    @property
    def name(self) -> str:
        return f"verify-{self.card}-{self.setup}"


class Schedules(Section):
    version: int
    nightly: tuple[Nightly, ...] = ()
    verify: tuple[Verify, ...] = ()
    recipes: tuple[RecipeName, ...] = ()

    @field_validator("version")
    @classmethod
    def _is_ours(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this omnigrpo reads version {FORMAT_VERSION}, not {version}")
        return version

    @field_validator("nightly")
    @classmethod
    def _names_differ(cls, nightly: tuple[Nightly, ...]) -> tuple[Nightly, ...]:
        for name, count in collections.Counter(entry.name for entry in nightly).items():
            if count > 1:
                raise ValueError(f"{count} recipes are named {name}, and would share a champion; rename one")
        return nightly

    @field_validator("verify")
    @classmethod
    def _setups_differ(cls, verify: tuple[Verify, ...]) -> tuple[Verify, ...]:
        if len({entry.name for entry in verify}) < len(verify):
            raise ValueError("a setup is listed twice; keep one")
        return verify

    @property
    def offered(self) -> list[str]:
        return [*(entry.recipe for entry in self.nightly), *self.recipes]


def load_schedules(file: Path) -> Schedules:
    file = file.expanduser()
    problems: list[str] = []
    try:
        values = parse_yaml(file.read_bytes(), problems)
    except (OSError, UserError) as error:
        raise UserError(f"The schedules in {file} cannot be read: {error}") from None
    if not isinstance(values, dict) or not values.keys() & Schedules.model_fields.keys():
        raise UserError(
            f"{file} is not a file of schedules. It should have `version: {FORMAT_VERSION}`, "
            "and list your recipes under `nightly` or `recipes`."
        )
    values = {key: value for key, value in values.items() if value is not None}  # all entries commented out
    try:
        schedules = Schedules.model_validate(values, context=file.resolve().parent)
    except ValidationError as error:
        problems += [explain(details, Schedules) for details in error.errors()]
    if problems:
        raise UserError("\n  - ".join([f"The schedules in {file} cannot be used:", *problems]))
    return schedules
