"""Reads and writes a job's folder, through which a task and its job exchange inputs and results."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from omnigrpo.core.results.files import write_whole
from omnigrpo.core.results.manifest import sealed, unsealed
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Spec, Summary

JOURNAL = "journal"
PAUSE_FILE = "pause"  # its text is the reason; a shell can write it too
DEADLINE_FILE = "pause-at"  # seconds since the epoch, a space and the reason


class Outcome(BaseModel):
    """How a job's program ended. A program that was killed writes none."""

    summary: Summary | None = None
    refusal: str | None = None
    by_watchdog: bool = False  # the refusal is the watchdog's
    crash: str | None = None
    paused: str | None = None  # why it was asked to pause


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def out(self) -> Path:
        return self.path / "out"

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def journal(self) -> Journal:
        return Journal(self.path / JOURNAL)

    def continue_journal(self, shared: Path) -> None:
        """Keep the journal in `shared`, where it outlives this job."""
        shared.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(parents=True, exist_ok=True)
        self.journal.folder.unlink(missing_ok=True)
        self.journal.folder.symlink_to(shared)

    def keep_journal(self) -> None:
        """Copy the journal into the result."""
        if self.journal.size:
            skipped = shutil.ignore_patterns("*progress*")
            shutil.copytree(self.journal.folder, self.out / JOURNAL, ignore=skipped, dirs_exist_ok=True)

    def discard_attempt(self) -> None:
        """Remove what a failed job made, but not work that the next can resume."""
        self.forget_outcome()
        resumable = self.work.is_dir() and any(self.work.iterdir())
        shutil.rmtree(self.out if resumable else self.path, ignore_errors=True)

    def request_pause(self, reason: str) -> None:
        """Ask the job to save and end after its current step. Only training obeys this."""
        (self.path / PAUSE_FILE).write_text(reason, encoding="utf-8")

    def pause_at(self, when: float, reason: str) -> None:
        """Schedule a pause for this `time.time()`, even if the flow is gone by then. The last call wins."""
        self._write(DEADLINE_FILE, f"{when} {reason}")

    def pause_reason(self) -> str | None:
        if reason := self._read(PAUSE_FILE):
            return reason
        when, _, reason = self._read(DEADLINE_FILE).partition(" ")
        return reason if when and time.time() >= float(when) else None

    def write_spec(self, spec: Spec) -> None:
        self._write("spec.json", spec.model_dump_json(indent=2))

    def read_spec[S: Spec](self, kind: type[S]) -> S:
        return kind.model_validate_json((self.path / "spec.json").read_bytes())

    def spec_values(self) -> dict[str, Any]:
        """Return the spec unvalidated, for runtimes, which do not know its class."""
        return json.loads((self.path / "spec.json").read_bytes())

    def write_provenance(self, provenance: dict[str, str]) -> None:
        self._write("provenance.json", sealed(provenance))

    def read_provenance(self) -> dict[str, str]:
        try:
            return unsealed(self._read("provenance.json"))
        except ValueError:
            return {}

    def write_outcome(self, outcome: Outcome) -> None:
        self._write("outcome.json", sealed(outcome.model_dump(mode="json"), indent=2))

    def read_outcome(self) -> Outcome:
        try:
            return Outcome.model_validate(unsealed(self._read("outcome.json")))
        except ValueError:  # a damaged outcome counts as a missing one
            return Outcome()

    def forget_outcome(self) -> None:
        for name in ("outcome.json", PAUSE_FILE, DEADLINE_FILE):
            (self.path / name).unlink(missing_ok=True)
        self.journal.progress_file.unlink(missing_ok=True)  # the next job takes seconds to write its own

    def _read(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _write(self, name: str, text: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(self.path / name, text)
