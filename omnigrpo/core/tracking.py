"""Where a run's figures go. The library writes to this seam and knows no tracking server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class SampleRollout:
    """One group as a person reads it."""

    id: str
    question: str
    answer: str
    images: Sequence[Image]
    responses: Sequence[str]
    rewards: Sequence[float]


class MetricsSink(Protocol):
    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None: ...
