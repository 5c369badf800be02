"""The types for rows as they are read, the reasons for dropping one, and parsers for their fields."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum

TRAIN = "train"

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test)_?([ab])?(?![a-z])", re.IGNORECASE
)
# These count only as a whole name: in `mmmu_eval_rows`, "eval" may just say where the rows came from.
_HELD_OUT = re.compile(r"(?:^|/)(?:eval(?:uation)?|h[eo]ld[ _-]?out)(?:$|[./])", re.IGNORECASE)


class Reason(StrEnum):
    MALFORMED = "malformed row"
    ROW_TOO_LARGE = "row too large"
    NO_QUESTION = "no question"
    NO_ANSWER = "no answer"
    NO_IMAGE = "no image"
    PLACEHOLDERS = "placeholders do not match images"
    TOO_MANY_IMAGES = "too many images"
    OUTSIDE_FOLDER = "image path outside the data folder"
    IMAGE_MISSING = "image missing"
    IMAGE_TOO_LARGE = "image too large"
    IMAGE_UNREADABLE = "image unreadable"
    IMAGE_REFUSED = "image refused by the model"
    RESERVED_TOKEN = "reserved token in the question"
    PROMPT_TOO_LONG = "prompt too long"
    HELD_OUT_IMAGE = "image is in a held-out set"
    DUPLICATE = "duplicate"
    UNCHECKABLE = "no checkable answer"


# Valid data has these by design, so they do not count towards the limit on faulty rows.
EXPECTED_REASONS = (Reason.DUPLICATE, Reason.UNCHECKABLE)


class Drop(Exception):
    """Raised to drop one row or image. Preparation carries on with the others."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail[:300].encode(errors="replace").decode()


@dataclass(frozen=True)
class NamedImage:
    paths: tuple[str, ...]  # where it may be in the data folder, likeliest first


@dataclass(frozen=True)
class RawRow:
    question: str
    answer: str
    images: tuple[NamedImage | bytes, ...]
    question_type: str = ""
    split: str = ""  # TRAIN, a held-out set's name, or empty when the data does not say


type RowWithId = tuple[str, RawRow | Drop]  # the row's id, which says where it stands in its file


@dataclass(frozen=True)
class RowFile:
    """One file of rows."""

    read: Callable[[], Iterator[RowWithId]]
    split: str = ""
    deduplicate: bool = False


def row_too_large(max_kib: int | None) -> Drop:
    return Drop(Reason.ROW_TOO_LARGE, f"over data.limits.row_kib ({max_kib})")


def attempt[T](build: Callable[..., T], *arguments: object) -> T | Drop:
    try:
        return build(*arguments)
    except Drop as drop:
        return drop


def question_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise Drop(Reason.NO_QUESTION, "" if value is None or isinstance(value, str) else "it is not text")
    return value.replace("\r\n", "\n").strip()


def answer_text(value: object, if_absent: Reason = Reason.NO_ANSWER) -> str:
    """Convert an answer of any scalar type to the text that a response would give."""
    match value:
        case bool():
            return "yes" if value else "no"
        case float() if math.isfinite(value):
            return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
        case int() | Decimal():
            return str(value)
        case str() if value.strip():
            return value.replace("\r\n", "\n").strip()
        case [first, *others] if all(other == first for other in others):
            return answer_text(first, if_absent)
        case [_, *_] | dict():
            raise Drop(if_absent, f"not one value: {value}")
    raise Drop(if_absent)


def split_named_in(text: str) -> str:
    """Return the split named in `text`, such as `train` or `valA`, or "". In a path, the first counts."""
    if not (match := _SPLIT.search(text)):
        return "val" if _HELD_OUT.search(text.strip()) else ""
    word, condition = match[1].lower(), (match[2] or "").upper()
    return TRAIN if word.startswith(TRAIN) else ("test" if word == "test" else "val") + condition
