"""Keeps a run's saves. Each is written aside during the next step and renamed into place once approved."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from omnigrpo.core.checkpoints.checkpoint import (
    CHECKSUMS_FILE,
    OPTIMIZER_FOLDER,
    Checkpoint,
    copy_base_into,
    damaged_small_files,
)
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.checkpoints.torch_dist_index import read_index
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.rewards import ACCURACY
from omnigrpo.core.recipes.train import NEWEST_SAVES, TrainSettings
from omnigrpo.core.results.files import checksums, file_names
from omnigrpo.core.rollouts.buffer import BufferState

FORMAT_VERSION = 1
CARRY_OVER_FORMAT_VERSION = 2  # it lists rows that are still to be trained, which an older release would skip
_PROGRESS_FILE = "progress.json"

log = logging.getLogger(__name__)


class DamagedSaveError(UserError):
    """A save cannot be read as it was written. An older one may stand in."""


@dataclass(frozen=True)
class TrainingState:
    """What a save holds besides the weights and the optimizer's state."""

    buffer: BufferState = BufferState()  # noqa: RUF009
    history: tuple[Mapping[str, float], ...] = ()  # each step's metrics

    @property
    def step(self) -> int:
        return len(self.history)

    def after(self, buffer: BufferState, metrics: Mapping[str, float]) -> "TrainingState":
        return TrainingState(buffer, (*self.history, metrics))


class Saves:
    """The folder of a run's saves: finds the newest intact one, commits new ones and prunes old ones."""

    def __init__(self, folder: Path, settings: TrainSettings, metric: str = ACCURACY) -> None:
        self._folder, self.settings = folder, settings
        self._best_by = f"validation/{metric}"  # by name, as earlier steps may have gone by another metric

    @contextmanager
    def locked(self) -> Iterator["Saves"]:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._folder / "lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is training in {self._folder}. Wait for it, or stop it.") from None
        with lock:
            for unfinished in self._folder.glob("unfinished-*"):
                shutil.rmtree(unfinished)
            yield self

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def newest(self) -> TrainingState:
        """Return the state of the newest intact save, after reading all of it in this process."""

        def verified(state: TrainingState) -> TrainingState:
            if state.step:
                self.verify(state.step)
            return state

        return self.from_newest(verified)

    def from_newest[T](self, resume: Callable[[TrainingState], T]) -> T:
        """Call `resume` with the newest save's state, and with an older one's after a DamagedSaveError.

        Only the small files are checked here: whoever reads a tensor checks it. Saves past the last step
        are left out. If none is left, `resume` is called with an empty state.
        """
        for step in self._steps_up_to(self.settings.steps):
            try:
                return resume(_read_state(self.path(step)))
            except DamagedSaveError as error:
                log.warning("Passing over the damaged save %s: %s", self.path(step), error)
        return resume(TrainingState())

    def verify(self, step: int, optimizer: bool = True) -> None:
        """Read a save's tensors, and raise DamagedSaveError if one fails its checksum."""
        with _reading_a_save():
            TorchDistReader(self.path(step)).verify()
            if optimizer:
                TorchDistReader(self.path(step) / OPTIMIZER_FOLDER).verify()

    def is_due(self, step: int) -> bool:
        settings = self.settings
        may_be_best = bool(settings.checkpoints.keep_best) and settings.validation.is_due(step)
        return step % settings.checkpoints.every == 0 or step == settings.steps or may_be_best

    def begin(self, step: int) -> Path:
        """Return the folder that a save is written to until `commit`."""
        return self._folder / f"unfinished-{step:06}"

    def commit(self, state: TrainingState) -> None:
        unfinished = self.begin(state.step)
        saved = {
            "format_version": FORMAT_VERSION,
            "rows_drawn": state.buffer.rows_drawn,
            "history": state.history,
        }
        if rows := state.buffer.carried_over:
            saved |= {"format_version": CARRY_OVER_FORMAT_VERSION, "carried_over": rows}
        (unfinished / _PROGRESS_FILE).write_text(json.dumps(saved))
        _write_checksums(unfinished)
        _flush(unfinished)
        self._remove(state.step)  # only a damaged save can be in the way
        unfinished.rename(self.path(state.step))
        self._prune(state)

    def fall_back(self, good_step: int, bad_step: int) -> Path | None:
        """Remove the saves after `good_step`, up to `bad_step`. Return the newest that is left."""
        for step in self._steps_up_to(bad_step):
            if step <= good_step:
                return self.path(step)
            self._remove(step)
        return None

    def copy_weights(self, step: int, out: Path) -> None:
        ignored = shutil.ignore_patterns(OPTIMIZER_FOLDER, _PROGRESS_FILE, CHECKSUMS_FILE)
        shutil.copytree(self.path(step), out, ignore=ignored, dirs_exist_ok=True)
        copy_base_into(out, Checkpoint(self.path(step)))

    def best_steps(self, state: TrainingState) -> list[int]:
        """Return the steps of the best-validated saves, best first. Of equals, the newer comes first."""
        scores = {
            step: metrics[self._best_by]
            for step in self._steps_up_to(state.step)
            if self._best_by in (metrics := state.history[step - 1])
        }
        return sorted(scores, key=lambda step: -scores[step])[: self.settings.checkpoints.keep_best]

    def _steps_up_to(self, last: int) -> list[int]:
        """List the saved steps, newest first. Those after `last` are a longer run's, and are left alone."""
        steps = (int(path.name.removeprefix("step-")) for path in self._folder.glob("step-" + "[0-9]" * 6))
        return sorted((step for step in steps if step <= last), reverse=True)

    def _prune(self, state: TrainingState) -> None:
        steps = self._steps_up_to(state.step)
        # The watchdog may yet reject the recent steps. Keep a save from before them, and its successor.
        recent = sum(step > state.step - self.settings.watchdog.patience for step in steps)
        kept = {*steps[:NEWEST_SAVES], *steps[recent - 1 : recent + 1], *self.best_steps(state)}
        for step in set(steps) - kept:
            self._remove(step)

    def _remove(self, step: int) -> None:
        if self.path(step).exists():
            shutil.rmtree(self.path(step).rename(self._folder / f"unfinished-removal-{step}"))


class CheckpointManager:
    """Has the trainer write each save that is due, and commits it once its step has been approved."""

    def __init__(self, saves: Saves, save: Callable[[Path], None], finish_save: Callable[[], None]) -> None:
        self._saves, self._save, self._finish_save = saves, save, finish_save
        self._begun: int | None = None
        self._approved: TrainingState | None = None

    def advance(self, step: int, force: bool) -> None:
        """Complete the last step's save, and begin this one's if it is due."""
        self._complete()
        if force or self._saves.is_due(step):
            self._save(self._saves.begin(step))
            self._begun = step

    def approve(self, state: TrainingState) -> None:
        """Allow the step's save to be committed with this state, as the step has passed the watchdog."""
        if self._begun == state.step:
            self._approved = state
            if not self._saves.settings.checkpoints.background:
                self._complete()

    def _complete(self) -> None:
        state, self._approved = self._approved, None
        if state:
            self._finish_save()
            self._saves.commit(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # After a refusal the ranks are still in step. After a crash or a stall, asking them could hang.
        if error is None or isinstance(error, UserError):
            self._complete()


@contextmanager
def _reading_a_save() -> Iterator[None]:
    """Turn a failure to read into DamagedSaveError."""
    try:
        yield
    except (OSError, ValueError, KeyError, UserError) as error:
        raise DamagedSaveError(str(error)) from error


def _read_state(folder: Path) -> TrainingState:
    with _reading_a_save():
        if damaged := damaged_small_files(folder):
            raise ValueError(f"{', '.join(damaged)} changed after it was written")
        saved = json.loads((folder / _PROGRESS_FILE).read_bytes())
        if saved["format_version"] <= CARRY_OVER_FORMAT_VERSION:
            Checkpoint(folder)
            for part in (folder, folder / OPTIMIZER_FOLDER):
                read_index(part)
            buffer = BufferState(saved["rows_drawn"], tuple(saved.get("carried_over", ())))
            return TrainingState(buffer, tuple(saved["history"]))
    raise UserError(f"{folder} was saved by a newer omnigrpo. Upgrade, or move it away to start again.")


def _write_checksums(folder: Path) -> None:
    """Checksum a save's small files. The tensors' files are large, and each chunk has a CRC of its own."""
    names = [name for name in file_names(folder) if not name.endswith(".distcp")]
    (folder / CHECKSUMS_FILE).write_text(json.dumps(checksums(folder, names)))


def _flush(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
