"""Each step's batch, drawn when it is needed or, with `generation.overlap`, while the step before trains."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.training.phases import PhaseTimer
from omnigrpo.core.training.rollouts import Batch, Rollouts


class Batches:
    """A batch drawn ahead is in no save, so a resumed run draws its rows again."""

    def __init__(self, rollouts: Rollouts, engine: Engine) -> None:
        self._rollouts, self._engine = rollouts, engine
        self._thread = ThreadPoolExecutor(1)
        self._ahead: Batch | None = None

    @contextmanager
    def take(self, step: int, rows_before: int, timer: PhaseTimer) -> Iterator[Batch]:
        """Train inside. Afterwards the engine is idle, so no batch is ever more than one step stale."""
        batch = self._ahead or self._rollouts.draw(self._engine, step, rows_before, timer)
        coming = self._draw_ahead(step + 1, rows_before + batch.rows_drawn, timer)
        yield batch
        self._ahead = coming.result() if coming else None

    def _draw_ahead(self, step: int, rows_before: int, timer: PhaseTimer) -> Future[Batch] | None:
        if not self._rollouts.recipe.generation.overlap or step > self._rollouts.last_step:
            return None
        return self._thread.submit(self._rollouts.draw, self._engine, step, rows_before, timer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False)  # a stalled engine would never answer
