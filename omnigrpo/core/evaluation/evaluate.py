"""Scores a model on held-out sets."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.result import Evaluation, Response, ScoredRow, SetResult
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.parallel import bounded_map
from omnigrpo.core.recipes.generation import EvaluateSettings
from omnigrpo.core.rewards.checks import answer_kind
from omnigrpo.core.rewards.grader import Grade, Grader, require_metric
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.rollouts.grading import GradedGroup, grade_groups
from omnigrpo.core.seeds import derive_seed

BATCH_PIXEL_BYTES = 8 * 2**30  # a batch ends early once its processed images take this much host memory
_ENCODED_AHEAD = 32


@dataclass(frozen=True)
class _Row:
    set: str
    index: int
    example: Example
    request: Request


def evaluate(
    engine: Engine,
    processor: Processor,
    grader: Grader,
    sets: Mapping[str, Sequence[Example]],
    settings: EvaluateSettings,
    max_new_tokens: int,
    on_progress: Callable[[int, int], None] | None = None,
    on_grades: Callable[[Sequence[Grade]], None] = lambda grades: None,
) -> Evaluation:
    """Sample and grade the sets. Equal settings give every model the same rows and seeds, so results pair."""
    if not sets or not all(sets.values()):
        raise UserError(
            "There are no held-out rows to evaluate on. Add images, or name a set in data.held_out."
        )
    sampling = Sampling(settings.samples, max_new_tokens, settings.temperature)
    by_set = [
        [(name, index) for index in _choose_rows(name, len(examples), settings)]
        for name, examples in sets.items()
    ]
    chosen = list(itertools.chain.from_iterable(by_set))
    scored: dict[str, list[ScoredRow]] = {name: [] for name in sets}

    def encode(row: tuple[str, int, Example]) -> _Row:
        name, index, example = row
        seed = derive_seed("evaluate", settings.seed, example.id)
        return _Row(name, index, example, Request(processor.encode(example), seed))

    def score(batch: Sequence[_Row]) -> None:
        examples, requests = [row.example for row in batch], [row.request for row in batch]
        groups = grade_groups(processor, grader, examples, engine.generate(requests, sampling))
        for row, graded in zip(batch, groups, strict=True):
            scored[row.set].append(_scored_row(row.index, graded))
        on_grades([grade for graded in groups for grade in graded.grades])

    with ThreadPoolExecutor() as threads:
        for queue in by_set if settings.batch_size else [chosen]:
            # Read in this thread, as stored rows share their open files.
            examples = ((name, index, sets[name][index]) for name, index in queue)
            rows = iter(bounded_map(threads.submit, _ENCODED_AHEAD)(encode, examples))
            while batch := _next_batch(rows, settings.prompts_per_batch(max_new_tokens)):
                score(batch)
                del batch  # frees their pixels before the next batch's are made
                if on_progress:
                    on_progress(sum(map(len, scored.values())), len(chosen))
    metric = grader.settings.metric(settings.metric).name
    evaluation = Evaluation({name: SetResult(rows, metric) for name, rows in scored.items()})
    require_metric(metric, [grade for result in evaluation.sets.values() for grade in result.grades])
    return evaluation


def _next_batch(rows: Iterator[_Row], most: int) -> list[_Row]:
    batch, size = [], 0
    for row in itertools.islice(rows, most):
        batch.append(row)
        size += sum(pixels.nbytes for media in row.request.prompt.media for pixels in media.pixels.values())
        if size >= BATCH_PIXEL_BYTES:
            break
    return batch


def _choose_rows(name: str, count: int, settings: EvaluateSettings) -> Sequence[int]:
    """Choose rows at random: the first rows of a file share a few images and often one kind of question."""
    if settings.max_rows is None or count <= settings.max_rows:
        return range(count)
    drawn = heapq.nsmallest(
        settings.max_rows, range(count), lambda row: derive_seed(settings.seed, name, row)
    )
    return sorted(drawn)


def _scored_row(index: int, graded: GradedGroup) -> ScoredRow:
    example, completions = graded.example, graded.group.completions
    responses = tuple(
        Response(text, len(completion.token_ids), completion.finish_reason == "length", grade)
        for text, completion, grade in zip(graded.responses, completions, graded.grades, strict=True)
    )
    return ScoredRow(
        index=index,
        id=example.id,
        image=example.images[0].key if example.images else example.id,
        question=example.question,
        answer=example.answer,
        question_type=example.question_type or answer_kind(example.answer),
        responses=responses,
    )
