"""Notes, beside a training's saves, on the runs that have yet to finish. Retention reads them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.errors import WatchdogError
from omnigrpo.infra.host.home import in_this_home
from omnigrpo.infra.jobs.runtime import JobPausedError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Unfinished:
    paused: bool  # on request, so somebody means to continue it
    needs: list[Path]


@contextmanager
def training_to(steps: int, history: Path, needs: Sequence[Path]) -> Iterator[None]:
    """The note stays unless this ends well, so it outlasts `kill -9`."""
    history.mkdir(parents=True, exist_ok=True)
    note = json.dumps({"format_version": FORMAT_VERSION, "needs": list(map(str, needs))})
    (history / f"{steps}.started").write_text(note, encoding="utf-8")
    try:
        yield
    except JobPausedError:
        (history / f"{steps}.paused").write_text(note, encoding="utf-8")
        raise
    except WatchdogError:  # a nightly gives it up, so a note of an earlier pause would keep it for ever
        (history / f"{steps}.paused").unlink(missing_ok=True)
        raise
    for file in _notes(history):
        if int(file.stem) <= steps:
            file.unlink(missing_ok=True)


def unfinished(history: Path) -> Unfinished | None:
    if not (notes := _notes(history)):
        return None
    return Unfinished(
        any(it.suffix == ".paused" for it in notes), [it for note in notes for it in _needs(note)]
    )


def _notes(history: Path) -> list[Path]:
    return [*history.glob("[0-9]*.started"), *history.glob("[0-9]*.paused")]


def _needs(note: Path) -> list[Path]:
    try:
        return [in_this_home(Path(path)) for path in json.loads(note.read_bytes())["needs"]]
    except (OSError, ValueError, KeyError):  # it is being written, or its run has just finished
        return []
