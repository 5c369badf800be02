"""Measures prompts with the model's own processor. A prompt that does not fit is dropped, never cut."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from omnigrpo.core.data.rows import Drop, Reason, attempt
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Turn
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.results.files import write_unless_intact, write_whole

if TYPE_CHECKING:
    from omnigrpo.core.families.processor import Processor

type Sizes = list[tuple[int, int]]
type PromptLength = tuple[int | None, str | None, str | None]  # tokens, or the reason and detail of a drop


@dataclass(frozen=True)
class PromptLengthFilter:
    """Counts a prompt's tokens, or drops it. It is picklable: each worker builds the processor once."""

    folder: Path
    identity: str
    model: ModelSettings
    max_tokens: int

    @property
    def processor(self) -> Processor:
        return _processor(self)

    def measure(self, question: str, sizes: Sizes, history: Sequence[Sequence[str]] = ()) -> int:
        from omnigrpo.core.families.processor import ChatTemplateError

        processor, turns = self.processor, [Turn(*turn) for turn in history]
        text = " ".join([*(turn.text for turn in turns), question]).replace(IMAGE_PLACEHOLDER, " ")
        if reserved := [token for token in processor.reserved_tokens if token in text]:
            raise Drop(Reason.RESERVED_TOKEN, reserved[0])
        if stops := [index for token, index in processor.stop_tokens.items() if token in text]:
            raise Drop(Reason.RESERVED_TOKEN, f"it would end the turn (token {min(stops)})")
        try:
            tokens = processor.prompt_length(question, sizes, turns)
        except ChatTemplateError as error:
            raise Drop(Reason.CHAT_REFUSED, str(error)) from error
        except UserError as error:
            raise Drop(Reason.IMAGE_REFUSED, str(error)) from error
        if tokens > self.max_tokens:
            limit = f"model.context and data.max_prompt_tokens allow {self.max_tokens}"
            raise Drop(Reason.PROMPT_TOO_LONG, f"{tokens} tokens; {limit}")
        if any(map(processor.is_resized_by_vllm, sizes)):
            cause = "vLLM would resize an image that so nearly fills model.context"
            raise Drop(Reason.PROMPT_TOO_LONG, f"{tokens} tokens; {cause}")
        return tokens


@dataclass(frozen=True)
class PromptBatch:
    positions: list[int]
    prompts: list[tuple[str, Sizes, list[list[str]]]]
    length_filter: PromptLengthFilter
    folder: Path


def measure_prompts(batch: PromptBatch) -> list[tuple[int, PromptLength]]:
    inputs = json.dumps([batch.length_filter.identity, batch.length_filter.max_tokens, batch.prompts])
    path = batch.folder / f"lengths-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.json"
    results = (attempt(batch.length_filter.measure, *prompt) for prompt in batch.prompts)
    rows = ((None, it.reason, it.detail) if isinstance(it, Drop) else (it, None, None) for it in results)
    write_unless_intact(path, lambda file: write_whole(file, json.dumps(list(rows))))
    return list(zip(batch.positions, json.loads(path.read_text()), strict=True))


@functools.lru_cache(maxsize=1)
def _processor(length_filter: PromptLengthFilter) -> Processor:
    from omnigrpo.core.families.processor import Processor  # loads torch, which only these workers need

    return Processor(length_filter.folder, length_filter.model)
