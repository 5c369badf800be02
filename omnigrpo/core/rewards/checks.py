"""The `exact` check: the same words, number or list, alone or as a sentence's conclusion."""

import re

from omnigrpo.core.rewards.values import (
    Quantity,
    as_number,
    as_quantity,
    as_words,
    normalise,
    paired_items,
    units_agree,
)

LONGEST_ANSWER = 1000  # characters; longer text is compared whole, never interpreted

# With one of these, a sentence denies, bounds or lists values instead of giving one.
HEDGE = re.compile(
    r"\b(?:or|nor|either|not|never|cannot|maybe|perhaps|possibly|between|except|unless|if)\b"
    r"|\b(?:than|least|most|over|under|above|below|up to) [-\d]"
    r"|n['’]t\b|[<>≤≥≠±?]|\\(?:pm|mp|neq?|leq?|geq?|lt|gt|lor|vee)\b"
)
_CHANGES_A_NUMBER = re.compile(
    "hundred|thousand|[mb]illion|trillion|dozen|half|halves|(?:third|quarter|fourth|fifth|tenth)s?|point|pi"
    "|squared|cubed|root|sqrt|sin|cos|tan|log|ln|plus|minus|negative|twice|double|factorial|yes|no|more|less|fewer"
    "|[b-hj-ln-z]"  # a variable
)
_LINK = re.compile(r"\b(?:is equal to|equals?|is|are|total of|made of|makes|choose)\b:?|=|≈|: ")
_OPTION_LABEL = re.compile(r"\(?[a-z][.)] (?=\S)")
_COUNT_AND_NOUN = re.compile(r"(\d+) ([a-z]{3,})")
_OPENING_VERDICT = re.compile(r"(yes|no|true|false)(?:$|[,.!;] (?!or\b))")
_YES_OR_NO = re.compile(r"\b(?:yes|no|true|false)\b(?! [a-z])")


def is_same_text(answer: str, truth: str) -> bool:
    if answer.strip() == truth.strip():
        return True
    short = max(len(answer), len(truth)) <= LONGEST_ANSWER
    return short and normalise(answer) == normalise(truth) != ""


def is_exact(answer: str, truth: str) -> bool:
    if (same := is_same_text(answer, truth)) or max(len(answer), len(truth)) > LONGEST_ANSWER:
        return same
    said, expected = normalise(answer), normalise(truth)
    if verdict := _yes_or_no(expected) if _OPENING_VERDICT.match(expected) else None:
        return _yes_or_no(said) == verdict
    if (items := paired_items(said, expected)) is not None:
        return bool(items) and all(is_exact(*pair) for pair in items)
    wanted = as_quantity(expected)
    if (number := as_number(wanted.amount)) is None:
        counted = _COUNT_AND_NOUN.fullmatch(expected)  # "3" will do for "3 apples"
        return conclusion(said) in {
            expected,
            *([counted[1]] if counted and _is_plain(counted[2]) else []),
        } - {""}
    given = stated_quantity(said)
    return given is not None and as_number(given.amount) == number and units_agree(given, wanted)


def answer_kind(truth: str) -> str:
    expected = normalise(truth[:LONGEST_ANSWER])
    if as_number(as_quantity(expected).amount) is not None:
        return "number"
    if _OPENING_VERDICT.match(expected):
        return "yes or no"
    return "choice" if re.fullmatch(r"\(?[a-j]\)?", expected) else "other"


def is_readable(answer: str, truth: str) -> bool:
    """Return whether the answer is of the expected kind, such as a number, whether right or wrong."""
    readers = {"number": stated_quantity, "yes or no": _yes_or_no}
    return bool(readers.get(answer_kind(truth), conclusion)(normalise(answer[:LONGEST_ANSWER])))


def conclusion(said: str) -> str | None:
    """Return what follows the last "is" or "=", or None if the sentence hedges or offers other values."""
    if HEDGE.search(said):
        return None
    if label := _OPTION_LABEL.match(said):
        said = said[label.end() :]
    *steps, last = (step.strip() for step in _LINK.split(said))
    if any(re.search(r"[,;&]|\b(?:and|but)\b", step) for step in steps[1:]):  # "x = 3, x = 4"
        return None
    numbers = {as_number(as_quantity(step).amount) for step in (*steps, last)} - {None}
    return as_words(last) if len(numbers) <= 1 else None


def stated_quantity(said: str) -> Quantity | None:
    """Return the number that an answer gives: bare, with a unit, or as the only one among plain words."""
    if (last := conclusion(said)) is None:
        return None
    if as_number((quantity := as_quantity(last)).amount) is not None:
        return quantity
    words = re.sub(r", |: ", " ", said).split()
    places = [place for place, word in enumerate(words) if not _is_plain(word)]
    if len(places) != 1:
        return None
    bare, with_next = (as_quantity(" ".join(words[places[0] : places[0] + count])) for count in (1, 2))
    return next((it for it in (with_next, bare) if as_number(it.amount) is not None), None)


def _is_plain(word: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+(?:['’-][a-z]+)*", word)) and not _CHANGES_A_NUMBER.fullmatch(word)


def _yes_or_no(said: str) -> str | None:
    """Read a reply as yes or no. "Yes, there is one" is a yes; "yes or no" and "no idea" are neither."""
    verdicts = {as_words(word) for word in _YES_OR_NO.findall(said)}
    opening = _OPENING_VERDICT.match(said)
    verdict = as_words(opening[1]) if opening else conclusion(said)
    return verdict if verdict in ("yes", "no") and verdicts <= {verdict} else None
