"""Times a step's phases, and defines the sink for metrics and samples, which hides the tracking server."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class SampleRollout:
    """One group as text and images, for a person to read."""

    id: str
    question: str
    answer: str
    images: Sequence[Image]
    responses: Sequence[str]
    rewards: Sequence[float]


class MetricsSink(Protocol):
    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None: ...


def time_left(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min left"
    return f"{minutes} min left" if seconds >= 90 else f"{seconds:.0f} s left"


class PhaseTimer:
    """Adds up a step's sampled tokens, and the seconds spent in each `with timer(phase)` block."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self.sampled_tokens = 0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - start)

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def metrics(self) -> dict[str, float]:
        seconds = self._seconds | {"step": time.perf_counter() - self._start}
        tokens = {"sampled_tokens": self.sampled_tokens} if self.sampled_tokens else {}
        return {f"seconds/{phase}": value for phase, value in seconds.items()} | tokens
