"""Reading a split from a file's name or a column."""

import re

from omnigrpo.core.data.rows import TRAIN

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test)_?([ab])?(?![a-z])", re.IGNORECASE
)


def split_named_in(text: str) -> str:
    """`train`, `val`, `valA`, `test` and so on, or nothing. In a path, the outermost name decides."""
    if not (match := _SPLIT.search(text)):
        return ""
    word, condition = match[1].lower(), (match[2] or "").upper()
    return TRAIN if word.startswith(TRAIN) else ("test" if word == "test" else "val") + condition
