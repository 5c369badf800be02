"""Logs a job's progress, metrics and samples to files.

The job's task forwards them to MLflow. So a tracking server that is down, or out of a node's reach,
cannot hurt training, and a reused result can log its curves again.
"""

import hashlib
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnigrpo.core.results.files import write_whole
from omnigrpo.core.results.manifest import sealed, unsealed
from omnigrpo.core.tracking import SampleRollout

if TYPE_CHECKING:
    from PIL.Image import Image

THUMBNAIL_SIZE = (512, 512)
# An empty line marks a restart. The first newline ends a line that a kill cut short.
RESTART_MARK = b"\n\n"

type JournalEntry = dict[str, Any]  # `step`, and `metrics` or `samples`

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageProgress:
    done: int = 0
    total: int | None = None
    note: str = ""

    def __str__(self) -> str:
        return (f"{self.done}/{self.total} {self.note}" if self.total else self.note).strip()


@dataclass(frozen=True)
class Journal:
    """A `MetricsSink` that also takes progress. It holds only a path, so it can be sent to actors."""

    folder: Path

    @property
    def entries_file(self) -> Path:
        return self.folder / "entries.jsonl"

    @property
    def progress_file(self) -> Path:
        return self.folder / "progress.json"

    @property
    def size(self) -> int:
        return self.entries_file.stat().st_size if self.entries_file.exists() else 0

    def progress(self, done: int, total: int | None = None, note: str = "") -> None:
        """Update the stage's progress bar. Leave `total` out where it is unknown."""
        write_whole(self.progress_file, sealed(asdict(StageProgress(done, total, note))))

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"step": step, "metrics": {name: float(value) for name, value in metrics.items()}})

    def log_samples(self, step: int, samples: Sequence[SampleRollout]) -> None:
        self._append({"step": step, "samples": [self._describe(sample) for sample in samples]})

    def begin_attempt(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.progress(0)
        if self.size:
            with self.entries_file.open("ab") as file:
                file.write(RESTART_MARK)

    def read_progress(self) -> StageProgress:
        try:
            return StageProgress(**unsealed(self.progress_file.read_bytes()))
        except (OSError, ValueError, TypeError):  # a shared file system may show it half replaced
            return StageProgress()

    def read_entries(self, offset: int = 0) -> tuple[list[JournalEntry], int]:
        """Return the entries after a byte offset, and the next offset. A repeated step counts once."""
        if not self.size:
            return [], offset
        with self.entries_file.open("rb") as file:
            file.seek(offset)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        entries: list[JournalEntry] = []
        for attempt in text.split(RESTART_MARK):
            if fresh := [entry for line in attempt.splitlines() if (entry := self._parse(line))]:
                entries = [entry for entry in entries if entry["step"] < fresh[0]["step"]] + fresh
        return entries, offset + len(text)

    def read_image(self, name: str) -> bytes | None:
        """Return a sample's thumbnail, unless it is missing or damaged."""
        content = file.read_bytes() if (file := self.folder / name).is_file() else b""
        return content if _image_name(content) == name else None

    def _parse(self, line: bytes) -> JournalEntry | None:
        try:
            entry = unsealed(line) if line else {}
        except ValueError:
            logger.warning("Leaving out a line of %s that is damaged or was cut short", self.entries_file)
            return None
        return entry if "step" in entry else None

    def _append(self, entry: JournalEntry) -> None:
        with self.entries_file.open("a") as file:
            file.write(sealed(entry) + "\n")

    def _describe(self, sample: SampleRollout) -> dict[str, Any]:
        return {
            "id": sample.id,
            "question": sample.question,
            "answer": sample.answer,
            "images": [self._save(image) for image in sample.images],
            "responses": list(sample.responses),
            "rewards": [float(reward) for reward in sample.rewards],
        }

    def _save(self, image: "Image") -> str:
        thumbnail, encoded = image.convert("RGB"), io.BytesIO()
        thumbnail.thumbnail(THUMBNAIL_SIZE)
        thumbnail.save(encoded, "JPEG", quality=85)
        name = _image_name(encoded.getvalue())
        (self.folder / name).write_bytes(encoded.getvalue())
        return name


def _image_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16] + ".jpg"
