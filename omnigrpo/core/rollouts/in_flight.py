"""Takes rows through their three stages at once: prompts and grades are made while the engine samples.

A row is known here by its place in the run's data order, counted from `train.first_row`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from queue import SimpleQueue
from threading import Lock

import numpy as np

from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group, Media, Prompt
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.rollouts.grading import GradedGroup, grade_groups
from omnigrpo.core.rollouts.stream import round_steps
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.tracking import PhaseTimer

_PROBE = -1  # its key, which is the lowest so that it starts first


@dataclass(frozen=True)
class RolloutSource:
    """A run's rows, with the processor that makes prompts of them and the grader that rewards responses."""

    recipe: Recipe
    train_rows: Sequence[Example]
    held_out: Mapping[str, Sequence[Example]]
    processor: Processor
    grader: Grader
    share_image: Callable[[Media], Media] = lambda image: image  # puts it where engine and trainer find it


class InFlight:
    def __init__(self, engine: Engine, source: RolloutSource) -> None:
        self._source, self._train, generation = source, source.recipe.train, source.recipe.generation
        self._sampling = Sampling(
            self._train.group_size,
            generation.max_new_tokens,
            generation.temperature,
            generation.top_p,
            generation.top_k,
            routed_experts=source.recipe.replays_routes,
        )
        self._stream = engine.stream(self._sampling)
        self._encoders, self._grader = ThreadPoolExecutor(), ThreadPoolExecutor(1)
        self._reading = Lock()
        self._prompts: dict[int, Future[tuple[Example, Prompt]]] = {}
        self._ungraded: SimpleQueue[tuple[Future[GradedGroup], Example, Group]] = SimpleQueue()
        self._graded: dict[int, Future[GradedGroup]] = {}
        self._probe: Group | None = None

    @property
    def finished(self) -> set[int]:
        """The rows that have been sampled to their ends, and not yet collected."""
        return set(self._graded)

    def prepare(self, rows: Sequence[int]) -> None:
        """Begin making these rows' prompts."""
        for row in rows:
            if row not in self._prompts:
                self._prompts[row] = self._encoders.submit(self._encode, row)

    def start(self, rows: Sequence[int], step: int, timer: PhaseTimer) -> None:
        self.prepare(rows)
        with timer("prompts"):
            for row in rows:
                seed = derive_seed(self._train.seed, step, self._train.first_row + row)
                self._stream.add(row, Request(self._prompts[row].result()[1], seed))

    def sample_probe(self, prompt: Prompt, step: int, timer: PhaseTimer) -> Group:
        """Return a group that is one round long, and not graded. The rows in flight advance meanwhile."""
        seed, self._probe = derive_seed(self._train.seed, step, "probe"), None
        self._stream.add(_PROBE, Request(prompt, seed, round_steps(self._sampling)))
        while not self._probe:
            self.advance(timer)
        return self._probe

    def advance(self, timer: PhaseTimer) -> None:
        before = self._stream.busy_seconds
        with timer("generate"):
            groups = self._stream.advance()
        timer.add("engine", self._stream.busy_seconds - before)
        self._probe = groups.pop(_PROBE, self._probe)
        for row, group in groups.items():
            self._graded[row] = Future()
            self._ungraded.put((self._graded[row], self._prompts[row].result()[0], group))
        if groups:
            self._grader.submit(self._grade_all)

    def pause(self, timer: PhaseTimer) -> None:
        with timer("generate"):
            timer.sampled_tokens += self._stream.pause()

    def graded(self, rows: Sequence[int], timer: PhaseTimer) -> list[GradedGroup]:
        """Wait for these finished rows' grades."""
        with timer("reward"):
            return [self._graded[row].result() for row in rows]

    def collect(self, rows: Sequence[int], timer: PhaseTimer) -> list[GradedGroup]:
        """Return these rows' graded groups, and forget the rows."""
        graded = self.graded(rows, timer)
        for row in rows:
            del self._prompts[row], self._graded[row]
        return graded

    def close(self) -> None:
        for threads in (self._encoders, self._grader):
            threads.shutdown(wait=False, cancel_futures=True)

    def _encode(self, row: int) -> tuple[Example, Prompt]:
        source, train = self._source, self._train
        with self._reading:  # stored rows share their open files
            example = source.train_rows[row_at(train.first_row + row, len(source.train_rows), train.seed)]
        prompt = source.processor.encode(example)
        # Only vLLM reads the decoded images.
        is_read = source.recipe.generation.chosen_engine == "vllm"
        media = (source.share_image(it if is_read else replace(it, image=None)) for it in prompt.media)
        return example, replace(prompt, media=tuple(media))

    def _grade_all(self) -> None:
        """Grade all that waits in one call, so that a slow reward's calls run side by side."""
        if not (waiting := [self._ungraded.get() for _ in range(self._ungraded.qsize())]):
            return
        (futures, examples, groups), source = zip(*waiting, strict=True), self._source
        try:
            graded = grade_groups(source.processor, source.grader, examples, groups, for_training=True)
        except BaseException as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, own in zip(futures, graded, strict=True):
                future.set_result(own)


def row_at(index: int, rows: int, seed: int) -> int:
    """Return the row at an index of the run's endless data order, which holds every row once an epoch."""
    epoch, offset = divmod(index, rows)
    return int(_epoch_order(rows, derive_seed(seed, "epoch", epoch))[offset])


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes; it does not for `permutation`.
    return np.random.PCG64(seed).random_raw(rows).argsort(kind="stable")
