"""Runs the doctor's steps under time limits, and records the result of each."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Check

POLL_SECONDS = 0.2


class Fault(Exception):
    """A step found a problem on these nodes."""

    def __init__(self, detail: str, nodes: Sequence[str]):
        super().__init__(detail)
        self.nodes = nodes


@dataclass
class TimedStep:
    name: str
    seconds: float
    detail: str = ""
    began: float = field(default_factory=time.monotonic)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.began > self.seconds


class DoctorReport:
    def __init__(self, journal: Journal, seconds: float):
        self.checks: list[Check] = []
        self.nodes: list[str] = []  # all of the run's, once they are known
        self._journal, self._seconds = journal, seconds
        self._current = TimedStep("start", float("inf"))

    @property
    def has_failed(self) -> bool:
        return any(check.status == "failed" for check in self.checks)

    @contextmanager
    def step(self, name: str, more_seconds: float = 0) -> Iterator[TimedStep]:
        self._current = step = TimedStep(name, self._seconds + more_seconds)
        self._journal.progress(0, note=name)
        yield step
        self.add(Check(step=name, detail=step.detail))

    def add(self, check: Check) -> None:
        self.checks.append(check)
        print(f"{check.status}: {check}", flush=True)

    def run(self, steps: Callable[[], None]) -> None:
        """Run `steps` until they end, fail or time out. The job's exit then frees whatever they held."""
        thread = threading.Thread(target=self._noting_failure, args=[steps], daemon=True)
        thread.start()
        while thread.is_alive() and not self._current.is_overdue:
            thread.join(POLL_SECONDS)
        if thread.is_alive() and not self.has_failed:
            self._fail(f"It did not end within {self._current.seconds:g} s.", self.nodes)

    def _noting_failure(self, steps: Callable[[], None]) -> None:
        try:
            steps()
        except Fault as fault:
            self._fail(str(fault), fault.nodes)
        except Exception as error:
            traceback.print_exc()
            # A worker group's errors say which actor it was, and on which node.
            named = [node for node in self.nodes if f" on {node} " in str(error)]
            self._fail(str(error) or type(error).__name__, named or self.nodes)

    def _fail(self, detail: str, nodes: Sequence[str]) -> None:
        where = ", ".join(dict.fromkeys(nodes)) or None
        self.add(Check(step=self._current.name, status="failed", node=where, detail=detail))
