"""The types for a prepared row, as training, evaluation and rewards receive it."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

IMAGE_PLACEHOLDER = "<image>"


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


class Columns(dict[str, Any]):
    """A row's cells, by `column_name`. Any spelling finds one: `Chart Type` is `chart_type`."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(column_name(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(column_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(column_name(name), default)

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"the row has no column {name}; it has {', '.join(self) or 'none'}")


@dataclass(frozen=True)
class ImageFile:
    key: str  # a hash of the content
    data: bytes  # encoded; `images.decode_image` is the one way to its pixels


class Turn(NamedTuple):
    role: str  # system, user or assistant
    text: str


@dataclass(frozen=True)
class Example:
    id: str
    question: str  # the whole of the last user turn
    answer: str
    images: tuple[ImageFile, ...] = ()  # one for each IMAGE_PLACEHOLDER of its turns, in order
    question_type: str = ""
    history: tuple[Turn, ...] = ()  # the system message and the turns before the question
    answers: tuple[str, ...] = ()  # all that are accepted, repeats included; by default only `answer`
    columns: Columns = field(default_factory=Columns, compare=False)

    def __post_init__(self) -> None:
        if self.answer not in self.answers:
            object.__setattr__(self, "answers", (self.answer,))
