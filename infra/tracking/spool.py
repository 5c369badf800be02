"""One MLflow run's records on disk, from when they are made until the server has them.

So they outlive an outage, and the flow itself. A full disk costs only that: it never ends a run.
"""

import contextlib
import json
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from omnigrpo.core.results.seals import sealed, unsealed
from omnigrpo.infra.home import home, lock_file
from omnigrpo.infra.tracking.records import FORMAT_VERSION, Record

ENDINGS = ("FINISHED", "FAILED", "KILLED")

logger = logging.getLogger(__name__)


class Spool:
    def __init__(self, run_id: str):
        self.run_id = run_id
        self._folder = home() / "tracking" / run_id
        self._waiting = self._folder / "waiting"  # there until the run has ended and all was delivered
        self._lock = FileLock(self._folder / "lock", thread_local=False)
        self._facts: set[str] = set()
        self._count = 0
        self._adding = threading.Lock()

    @classmethod
    def unsettled(cls) -> list["Spool"]:
        return [cls(waiting.parent.name) for waiting in sorted(home().glob("tracking/*/waiting"))]

    def claim(self) -> bool:
        """False while another flow has this run. The kernel ends a claim, however its flow dies."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        self._facts = {*self._delivered(), *(fact for _, record in self.waiting() for fact in record.facts)}
        self._count = max((int(file.stem) for file in self._waiting.glob("*.json")), default=0)
        return True

    def release(self) -> None:
        if self.status:
            with contextlib.suppress(OSError):  # not empty
                self._waiting.rmdir()
        self._lock.release()

    @property
    def status(self) -> str | None:
        """How the run ended. None while it goes on, and if its flow was killed."""
        with contextlib.suppress(FileNotFoundError):
            if (status := (self._folder / "status").read_text(errors="replace")) in ENDINGS:
                return status
        return None

    def note_status(self, status: str | None) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "status").write_text(status or "")

    def knows(self, fact: str) -> bool:
        return fact in self._facts

    def add(self, record: Record) -> Path:
        with self._adding:
            self._facts.update(record.facts)
            self._count += 1
            file = self._waiting / f"{self._count:09}.json"
        with contextlib.suppress(OSError):
            self._waiting.mkdir(exist_ok=True)
            file.write_text(sealed(record.model_dump()))
        return file

    def settle(self, file: Path, record: Record) -> None:
        with contextlib.suppress(OSError):
            if record.facts:
                with (self._folder / "delivered").open("a") as delivered:
                    # The newline also ends a line that was cut short.
                    delivered.write("\n" + sealed({"facts": record.facts}))
            file.unlink()

    def waiting(self) -> Iterator[tuple[Path, Record]]:
        for file in sorted(self._waiting.glob("*.json")):
            try:
                values = unsealed(file.read_bytes())
                if values["format_version"] <= FORMAT_VERSION:  # else it waits for a newer omnigrpo
                    yield file, Record(**values)
            except (ValueError, KeyError, TypeError):
                logger.warning("Leaving out the MLflow record %s, which is damaged or was cut short", file)
                file.unlink()

    def _delivered(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):
            for line in (self._folder / "delivered").read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    # The first release wrote bare lists.
                    yield from json.loads(line) if line.startswith(b"[") else unsealed(line)["facts"]


def handover() -> FileLock:
    """Held to claim an old run, so that a flow that only delivers its records is not taken for its owner."""
    return FileLock(lock_file("tracking"))
