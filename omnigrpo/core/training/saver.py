"""A save's way to the disk: begun in one step, written during the next, and visible only once approved."""

from typing import Self

from omnigrpo.core.errors import UserError
from omnigrpo.core.training.learner import Learner
from omnigrpo.core.training.saves import Progress, Saves


class Saver:
    def __init__(self, trainer: Learner, saves: Saves) -> None:
        self._trainer, self._saves = trainer, saves
        self._begun: int | None = None
        self._approved: Progress | None = None

    def advance(self, step: int, force: bool) -> None:
        """Complete the last step's save, and begin this one's if it is due."""
        self._complete()
        if force or self._saves.is_due(step):
            self._trainer.save(self._saves.begin(step))
            self._begun = step

    def approve(self, progress: Progress) -> None:
        """The step has ended well, and this is its record."""
        if self._begun == progress.step:
            self._approved = progress
            if not self._saves.settings.checkpoints.background:
                self._complete()

    def _complete(self) -> None:
        progress, self._approved = self._approved, None
        if progress:
            self._trainer.finish_save()
            self._saves.commit(progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # After a refusal the ranks are still in step. After a crash or a stall, asking them could hang.
        if error is None or isinstance(error, UserError):
            self._complete()
