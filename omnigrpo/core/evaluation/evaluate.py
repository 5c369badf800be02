"""Scoring a model on held-out sets."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from omnigrpo.core.data.example import Example
from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.result import Evaluation, Response, ScoredRow, SetResult
from omnigrpo.core.generation.engine import Engine, Request, Sampling
from omnigrpo.core.groups import Group
from omnigrpo.core.recipes.evaluate import EvaluateSettings
from omnigrpo.core.rewards.exact import answer_kind
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.seeds import derive_seed

if TYPE_CHECKING:
    from omnigrpo.core.models.processor import Processor


def evaluate(
    engine: Engine,
    processor: Processor,
    grader: Grader,
    sets: Mapping[str, Sequence[Example]],
    settings: EvaluateSettings,
    max_new_tokens: int,
    on_progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """The same settings draw the same rows and seeds for every model, so results pair up."""
    if not sets or not all(sets.values()):
        raise UserError(
            "There are no held-out rows to evaluate on. Add images, or name a set in data.held_out."
        )
    sampling = Sampling(settings.samples, max_new_tokens, settings.temperature)
    chosen = {name: _choose_rows(name, len(examples), settings) for name, examples in sets.items()}
    scored: dict[str, list[ScoredRow]] = {name: [] for name in sets}
    for name, indices in chosen.items():
        for batch in itertools.batched(indices, settings.batch_size):
            examples = [sets[name][index] for index in batch]
            requests = [
                Request(processor.encode(it), derive_seed("evaluate", settings.seed, it.id))
                for it in examples
            ]
            for index, example, group in zip(
                batch, examples, engine.generate(requests, sampling), strict=True
            ):
                scored[name].append(_score(index, example, group, processor, grader))
            if on_progress:
                on_progress(sum(map(len, scored.values())), sum(map(len, chosen.values())))
    return Evaluation({name: SetResult(rows) for name, rows in scored.items()})


def _choose_rows(name: str, count: int, settings: EvaluateSettings) -> Sequence[int]:
    """Drawn, because the first rows of a file share a few images and often one kind of question."""
    if settings.max_rows is None or count <= settings.max_rows:
        return range(count)
    drawn = heapq.nsmallest(
        settings.max_rows, range(count), lambda row: derive_seed(settings.seed, name, row)
    )
    return sorted(drawn)


def _score(index: int, example: Example, group: Group, processor: Processor, grader: Grader) -> ScoredRow:
    texts = [processor.decode(completion.token_ids) for completion in group.completions]
    responses = tuple(
        Response(text, len(completion.token_ids), completion.finish_reason == "length", grade)
        for text, completion, grade in zip(
            texts, group.completions, grader.grade(texts, example), strict=True
        )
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
