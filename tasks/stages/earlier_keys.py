"""Trainings that the first release stored under another key than today's.

Its keys held a reward's absolute path, and left out what the reward imports. Such a training is found once
by its old key. A note in its folder then ties it to today's key, which also holds after a move.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.nights import StateFile

type Lineage = dict[str, Any]  # what a training depends on, but for its steps


class _Note(StateFile):
    lineage: Lineage = {}  # noqa: RUF012


@dataclass(frozen=True)
class EarlierTraining:
    history: Path
    lineage: Lineage  # as it was keyed
    key: str  # today's

    def claim(self) -> None:
        """Tie it to today's key, so that no later edit of an imported module takes it for its own."""
        self.history.mkdir(parents=True, exist_ok=True)
        _Note(lineage=self.lineage).write(self.history / f"continued-as-{self.key}.json")

    @property
    def is_claimed(self) -> bool:
        return any(self.history.glob("continued-as-*.json"))


def claimed_by(key: str) -> EarlierTraining | None:
    for file in home().glob(f"training/*/continued-as-{key}.json"):
        return EarlierTraining(file.parent, _Note.read(file).lineage, key)
    return None
