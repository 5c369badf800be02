"""Reading a split from a file's name or a column."""

import re

from omnigrpo.core.data.rows import TRAIN

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test)_?([ab])?(?![a-z])", re.IGNORECASE
)
# Only as a whole name: within one, as in `mmmu_eval_rows`, it may just say where the rows came from.
_HELD_OUT = re.compile(r"(?:^|/)(?:eval(?:uation)?|h[eo]ld[ _-]?out)(?:$|[./])", re.IGNORECASE)


def split_named_in(text: str) -> str:
    """`train`, `val`, `valA`, `test` and so on, or nothing. In a path, the outermost name decides."""
    if not (match := _SPLIT.search(text)):
        return "val" if _HELD_OUT.search(text.strip()) else ""
    word, condition = match[1].lower(), (match[2] or "").upper()
    return TRAIN if word.startswith(TRAIN) else ("test" if word == "test" else "val") + condition
