"""The types for rows as they are read, the reasons for dropping one, and parsers for their fields."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum

from omnigrpo.core.example import Columns, Turn
from omnigrpo.core.rewards.extract import marked_answer

TRAIN = "train"

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?:mini)?val(?:id(?:ation|ate)?)?|dev"
    r"|(?P<test>test)(?:ing|(?P<kind>mini|dev))?)(?:set)?_?(?P<condition>[ab])?(?![a-z])",
    re.IGNORECASE,
)
_SHEET_ERROR = re.compile(r"#(?:N/A|N/D|NV|[A-Z]{3,8}[!?]|DIV/0!|GETTING_DATA)|Err:\d{3}|NaN|nan|<NA>|NaT")
_QUOTED = r"'[^']*'|\"[^\"]*\""
_NUMPY_TEXTS = re.compile(rf"\[(?:(?:{_QUOTED})\s+)+(?:{_QUOTED})\]")
_BETWEEN_TEXTS = re.compile(f"({_QUOTED})")
# These count only as a whole name: in `mmmu_eval_rows`, "eval" may just say where the rows came from.
_HELD_OUT_WORD = r"(?:eval(?:uation)?|h[eo]ld[ _-]?out)"
_HELD_OUT = re.compile(rf"(?:^|/){_HELD_OUT_WORD}(?:$|[./])", re.IGNORECASE)
HINTS_AT_HELD_OUT = re.compile(rf"(?<![a-z]){_HELD_OUT_WORD}(?![a-z])", re.IGNORECASE)


class Reason(StrEnum):
    MALFORMED = "malformed row"
    ROW_TOO_LARGE = "row too large"
    NO_QUESTION = "no question"
    NO_ANSWER = "no answer"
    NO_IMAGE = "no image"
    TEMPLATE = "template failed"
    CHAT_REFUSED = "turns refused by the chat template"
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
    HELD_OUT_QUESTION = "question is in a held-out set"  # of a row without images
    DUPLICATE = "duplicate"
    UNCHECKABLE = "no checkable answer"
    NO_RESPONSE = "no response"  # these two leave a row out of the warm-up only
    RESPONSE_TOO_LONG = "response too long"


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
    guesses: tuple[str, ...] = ()  # tried last, and only one of them may exist


@dataclass(frozen=True)
class RawRow:
    question: str | None  # None if no column holds one, so that a template must write it
    answer: str
    images: tuple[NamedImage | bytes, ...]
    question_type: str = ""
    split: str = ""  # TRAIN, a held-out set's name, or empty when the data does not say
    history: tuple[Turn, ...] = ()
    answers: tuple[str, ...] = ()  # all that are accepted, if there are several
    options: tuple[str, ...] = ()  # those that the question does not list itself, each with its letter
    columns: Columns = field(default_factory=Columns)
    notes: tuple[str, ...] = ()  # about how it was read; each is reported once


type RowWithId = tuple[str, RawRow | Drop]  # the row's id, which says where it stands in its file


@dataclass(frozen=True)
class RowFile:
    """One file of rows."""

    read: Callable[[], Iterator[RowWithId]]
    split: str = ""
    name: str = ""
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
    if _SHEET_ERROR.fullmatch(value.strip()):
        raise Drop(Reason.NO_QUESTION, f"the cell holds the error {value.strip()}")
    return value.replace("\r\n", "\n").strip()


def answer_text(value: object, if_absent: Reason = Reason.NO_ANSWER) -> str:
    """Convert one answer to the text that a response would give. A box or a record becomes JSON."""
    match value:
        case bool():
            return "yes" if value else "no"
        case float() if math.isfinite(value):
            return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
        case int() | Decimal():
            return str(value)
        case str() if _SHEET_ERROR.fullmatch(value.strip()):
            raise Drop(if_absent, f"the cell holds the error {value.strip()}")
        case str() if value.strip():
            return value.replace("\r\n", "\n").strip()
        case [first, *others] if all(it == first for it in others) and not _is_a_place(value):
            return answer_text(first, if_absent)
        case [_, *_] | dict() if value:
            return json.dumps(value, ensure_ascii=False, default=str)
    raise Drop(if_absent)


def _is_a_place(values: Sequence[object]) -> bool:
    return len(values) in (2, 4) and isinstance(values[0], int | float | list)


def accepted_answers(value: object, if_absent: Reason = Reason.NO_ANSWER) -> tuple[str, ...]:
    """Return every answer of a list of texts, repeats included. A list of numbers is one answer."""
    match value:
        case {"text": list(listed)} | {"target": list(listed)} | {"answers": list(listed)}:
            pass
        case [{"answer": _}, *_]:
            listed = [it.get("answer") if isinstance(it, dict) else it for it in value]
        case [*listed] if any(isinstance(it, str) for it in listed):
            pass
        case _:
            listed = [value]
    found = [attempt(_unmarked_answer, it, if_absent) for it in listed]
    if not (texts := tuple(it for it in found if isinstance(it, str))):
        raise next((it for it in found if isinstance(it, Drop)), Drop(if_absent))
    return texts


def _unmarked_answer(value: object, if_absent: Reason) -> str:
    """Return an answer, or the one that a worked solution has in its last tag or box."""
    text = answer_text(value, if_absent)
    return text if (marked := marked_answer(text)) is None else answer_text(marked, if_absent)


def commonest(answers: Sequence[str]) -> str:
    return max(answers, key=answers.count)


def listed_in(value: object) -> object:
    """Parse a list or a record that was saved as text, by JSON or by pandas. Return all else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints a list of texts with no commas, which Python would read as one text.
        text = _BETWEEN_TEXTS.sub(r"\1,", value) if _NUMPY_TEXTS.fullmatch(value) else value
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := ast.literal_eval(text.strip()), list | dict):
                return parsed
    return value


def splits_named_in(text: str) -> list[str]:
    """Return the splits that a name mentions, the one that counts first: train, then any but `dev`."""
    found = sorted(_SPLIT.finditer(text), key=lambda it: (not it["train"], it[0].lower() == "dev"))
    return list(dict.fromkeys(map(_split_name, found)))


def split_named_in(path: str) -> str:
    """Return a path's split, such as `train` or `valA`, or "". Its first part that names one split counts."""
    named = [splits for part in path.split("/") if (splits := splits_named_in(part))]
    if not named:
        return "val" if _HELD_OUT.search(path.strip()) else ""
    return next((splits for splits in named if len(splits) == 1), named[-1])[0]


def _split_name(match: re.Match[str]) -> str:
    if match["train"]:
        return TRAIN
    test = f"test{(match['kind'] or '').lower()}"
    return (test if match["test"] else "val") + (match["condition"] or "").upper()
