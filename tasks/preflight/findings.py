"""Collects the problems that a review finds, and runs its slow checks within a time limit."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # the recipe would fail on any machine
    missing_here: list[str] = field(default_factory=list)  # a run from this machine is refused for these
    warnings: list[str] = field(default_factory=list)
    model: Family | None = None

    def add(self, other: "Findings") -> None:
        for name in ("problems", "missing_here", "warnings"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))
        self.model = self.model or other.model


@contextmanager
def collecting_errors(messages: list[str]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        messages.append(" ".join(str(error).split()))


@dataclass(frozen=True)
class Probe:
    client: str  # probes that share a client run one after another
    ask: Callable[[], Findings]
    on_timeout: Findings


def run_probes(probes: Sequence[Probe], seconds: float | None) -> Findings:
    found = Findings()
    for answer in (probe.ask() for probe in probes) if seconds is None else _within(probes, seconds):
        found.add(answer)
    return found


def _within(probes: Sequence[Probe], seconds: float) -> Iterator[Findings]:
    answers: dict[int, Findings | Exception] = {}
    by_client = defaultdict(list)
    for index, probe in enumerate(probes):
        by_client[probe.client].append(index)

    def work(indexes: list[int]) -> None:
        for index in indexes:
            try:
                answers[index] = probes[index].ask()
            except Exception as error:
                answers[index] = error

    # A thread pool would make the process wait for its threads as it exits.
    threads = [threading.Thread(target=work, args=[group], daemon=True) for group in by_client.values()]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    for index, probe in enumerate(probes):
        if isinstance(answer := answers.get(index, probe.on_timeout), Exception):
            raise answer
        yield answer
