"""The `relaxed`, `anls` and `vqa` rewards, as ChartQA, DocVQA and VQAv2 define their metrics."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

_RELAXED_TOLERANCE = 0.05
_ANLS_THRESHOLD = 0.5
_AGREEING_PEOPLE = 3
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_CONTRACTION = re.compile(
    r"(?:ai|are|ca|could|did|does|do|had|has|have|is|might|must|need|ought|sha|should|was|were|wo|would)n't"
    r"|(?:could|might|must|should|would|not|they|we|what|where|who|you)'ve|(?:there|they|what|why|you)'re"
    r"|(?:he|how|that|there|what|when|where|who|why|someone)'s|(?:he|how|it|they|where|who|you)'d"
    r"|(?:how|it|they|what|who|why|you)'ll|ma'am|o'clock|y'all"
)


def relaxed(answer: str, truths: Sequence[str]) -> float:
    """Return 1 for a number within 5% of an accepted one, or for the same text in any case."""

    def accepts(truth: str) -> bool:
        given, wanted = _as_float(answer), _as_float(truth)
        if given is None or wanted is None:
            return answer.lower() == truth.lower()
        return abs(given - wanted) / abs(wanted) <= _RELAXED_TOLERANCE if wanted else not given

    return float(any(map(accepts, truths)))


def anls(answer: str, truths: Sequence[str]) -> float:
    """Return the best normalised Levenshtein similarity to an accepted answer, if that is over half."""

    def similarity(truth: str) -> float:
        given, wanted = (" ".join(text.lower().split()) for text in (answer, truth))
        longest = max(len(given), len(wanted), 1)
        if abs(len(given) - len(wanted)) >= _ANLS_THRESHOLD * longest:  # so a long response costs nothing
            return 0.0
        distance = _levenshtein(given, wanted) / longest
        return 1 - distance if distance < _ANLS_THRESHOLD else 0.0

    return max(map(similarity, truths))


def vqa(answer: str, truths: Sequence[str]) -> float:
    """Return a third for each person who agrees, at most 1, averaged over leaving each person out.

    Three answers or fewer are no poll, so any of them earns 1.
    """
    given = _vqa_words(answer)
    agrees = [_vqa_words(truth) == given for truth in truths]
    if len(truths) <= _AGREEING_PEOPLE:
        return float(any(agrees))
    return fmean(min((sum(agrees) - left_out) / _AGREEING_PEOPLE, 1) for left_out in agrees)


def _as_float(text: str) -> float | None:
    try:
        value = float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _levenshtein(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for count, one in enumerate(first, 1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(above[place] + (one != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def _vqa_words(text: str) -> list[str]:
    """Normalise as VQA's evaluation does. It adds a contraction's apostrophe, and we drop it."""
    original = text = " ".join(text.split())
    has_thousands = re.search(r"\d,\d", text)
    for mark in _PUNCTUATION:
        text = text.replace(
            mark, "" if has_thousands or f"{mark} " in original or f" {mark}" in original else " "
        )
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    kept = (word for word in words if word not in ("a", "an", "the"))
    return [word.replace("'", "") if _CONTRACTION.fullmatch(word) else word for word in kept]
