"""Copies a recipe with some keys changed. The copy is not validated: `plan` makes too many of them."""

import json
from operator import attrgetter
from typing import Any

from omnigrpo.core.recipes.section import Section

type Changes = dict[str, Any]  # by dotted key


def changed[S: Section](section: S, changes: Changes) -> S:
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        new = changed(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: new})
    return section


def differing(section: Section, changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if value != attrgetter(key)(section)}


def as_overrides(changes: Changes) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]


def as_flags(overrides: list[str]) -> str:
    return " ".join(f"--set {override}" for override in overrides)
