"""The built-in answer checks: `exact`, `choice` and `math`.

`exact` accepts the same words or number, alone or as a sentence's conclusion. `choice` accepts one option,
by its letter or its text. `math` settles numbers and words itself, and gives math-verify only expressions.
"""

import re
from fractions import Fraction

from omnigrpo.core.rewards.values import (
    Quantity,
    as_number,
    as_quantity,
    as_words,
    clean,
    normalise,
    units_agree,
)

_LONGEST_ANSWER = 1000  # characters; longer text is compared whole, never interpreted

# With one of these, a sentence denies, bounds or lists values instead of giving one.
_HEDGE = re.compile(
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
_YES_OR_NO = re.compile(r"\b(?:yes|no|true|false)\b(?! [a-z])")

# For `choice`.
_LISTED = re.compile(r"(?:^|(?<=\s))(?:\(([A-J])\)[.:]?|([A-J])[.):]) *")
_NAMED = re.compile(r"(?:(?:option|choice) )?\(?([a-j])(?:\)?|(?:\)[.:]?|[.:]) (.+))", re.IGNORECASE)
_ANOTHER_OPTION = re.compile(r"(?<![\w'’])(?:[B-HJ]|A(?! [a-z]))(?![\w'’])|\bor\b|(?<!\w)[a-j](?:[.)]|$)")

# For `math`.
_LONGEST_EXPRESSION = 300  # characters
_DIGITS_FOR_A_FRACTION = 6  # 0.333333 is a third, and 0.33 is not
_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln"
_MATHEMATICAL = re.compile(rf"[\d\\√π+*/^=]|\b(?:{_FUNCTIONS})\b")
_PROSE = re.compile(rf"(?<![\\a-z{{])(?!(?:{_FUNCTIONS})(?![a-z]))[a-z]{{4,}}")
# A date, a range, a time or a code such as H2O: it only looks like arithmetic.
_NOT_ARITHMETIC = re.compile(
    rf"\d+(?:-\d+)+|\d+/\d+/\d+|\d\d?:[0-5]\d|(?!\d*(?:{_FUNCTIONS}))[a-z\d]*[a-z]\d[a-z\d]*"
)
_SIDE_BY_SIDE = re.compile(r"\d(?:[ ~]|\\q?quad)+[\d.]")  # a list, which LaTeX would read as one number
# Nobody expects these as answers, and evaluating them takes longer than any time limit.
_POWER_TOWER = re.compile(r"(?:\^[{( ]*[\d.]+[}) ]*){3}")
_TO_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\*\*", "^"),
        (r"(?<!\\)sqrt ?", "√"),
        (r"√ ?(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),
        (r"√", r"\\sqrt"),
        (r"π|(?<![\\a-z])pi(?![a-z])", r"\\pi "),
        (r"[×·*]", r"\\cdot "),
        (r"÷", "/"),
        (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"(\1+\2/\3)"),
        (r"^([\d.]+) ?: ?([\d.]+)$", r"\1/\2"),
    )
]


def is_same_text(answer: str, truth: str) -> bool:
    if answer.strip() == truth.strip():
        return True
    short = max(len(answer), len(truth)) <= _LONGEST_ANSWER
    return short and normalise(answer) == normalise(truth) != ""


def is_exact(answer: str, truth: str) -> bool:
    if (same := is_same_text(answer, truth)) or max(len(answer), len(truth)) > _LONGEST_ANSWER:
        return same
    said, expected = normalise(answer), normalise(truth)
    if expected in ("yes", "no"):
        return _yes_or_no(said) == expected
    wanted = as_quantity(expected)
    if (number := as_number(wanted.amount)) is None:
        counted = _COUNT_AND_NOUN.fullmatch(expected)  # "3" will do for "3 apples"
        return conclusion(said) in {
            expected,
            *([counted[1]] if counted and _is_plain(counted[2]) else []),
        } - {""}
    given = _stated_quantity(said)
    return given is not None and as_number(given.amount) == number and units_agree(given, wanted)


def answer_kind(truth: str) -> str:
    expected = normalise(truth[:_LONGEST_ANSWER])
    if as_number(as_quantity(expected).amount) is not None:
        return "number"
    if expected in ("yes", "no"):
        return "yes or no"
    return "choice" if re.fullmatch(r"\(?[a-j]\)?", expected) else "other"


def is_readable(answer: str, truth: str) -> bool:
    """Return whether the answer is of the expected kind, such as a number, whether right or wrong."""
    readers = {"number": _stated_quantity, "yes or no": _yes_or_no}
    return bool(readers.get(answer_kind(truth), conclusion)(normalise(answer[:_LONGEST_ANSWER])))


def conclusion(said: str) -> str | None:
    """Return what follows the last "is" or "=", or None if the sentence hedges or offers other values."""
    if _HEDGE.search(said):
        return None
    if label := _OPTION_LABEL.match(said):
        said = said[label.end() :]
    *steps, last = (step.strip() for step in _LINK.split(said))
    if any(re.search(r"[,;&]|\b(?:and|but)\b", step) for step in steps[1:]):  # "x = 3, x = 4"
        return None
    numbers = {as_number(as_quantity(step).amount) for step in (*steps, last)} - {None}
    return as_words(last) if len(numbers) <= 1 else None


def _stated_quantity(said: str) -> Quantity | None:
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
    opening = re.match(r"(yes|no|true|false)(?:$|[,.!;] (?!or\b))", said)
    verdict = as_words(opening[1]) if opening else conclusion(said)
    return verdict if verdict in ("yes", "no") and verdicts <= {verdict} else None


def is_right_choice(answer: str, truth: str, question: str) -> bool:
    options = _listed_options(question)
    expected = _chosen_option(truth, options)
    return expected is not None and _chosen_option(answer, options) == expected


def _listed_options(question: str) -> dict[str, str]:
    """Return the question's options by letter, from the last run of labels that goes A, B, C."""
    labels = list(_LISTED.finditer(question))
    ends = [label.start() for label in labels[1:]] + [len(question)]
    runs: list[dict[str, str]] = [{}]
    for label, end in zip(labels, ends, strict=False):
        if (letter := label[1] or label[2]) == "A":
            runs.append({})
        if letter == chr(ord("A") + len(runs[-1])):
            runs[-1][letter] = question[label.end() : end].strip().partition("\n")[0]
    return next((run for run in reversed(runs) if len(run) > 1), {})


def _chosen_option(answer: str, options: dict[str, str]) -> str | None:
    if len(answer) > _LONGEST_ANSWER:
        return None
    text = clean(answer)
    by_text = [letter for letter, option in options.items() if is_exact(text, option)]
    named = _NAMED.fullmatch(text)
    if named and not named[2]:
        return named[1].upper()
    if named:
        letter = named[1].upper()
        described = [other for other, option in options.items() if is_exact(named[2], option)]
        return letter if letter in described or not (described or _ANOTHER_OPTION.search(named[2])) else None
    if len(by_text) == 1:
        return by_text[0]
    concluded = _NAMED.fullmatch(conclusion(text.casefold()) or "")
    return concluded[1].upper() if concluded and not concluded[2] else None


def quick_verdict(answer: str, truth: str) -> bool | tuple[str, str]:
    """Compare unequal answers without sympy. Return a verdict, or two LaTeX expressions to compare."""
    if max(len(answer), len(truth)) > _LONGEST_EXPRESSION:
        return False
    said, expected = normalise(answer), normalise(truth)
    if not (_MATHEMATICAL.search(said) and _MATHEMATICAL.search(expected)):
        return False
    if _NOT_ARITHMETIC.fullmatch(expected):
        return False
    whole = re.search(r"[=<>≤≥±]|\\(?:pm|leq?|geq?)\b", expected)  # an equation or a range is the answer
    last = said if whole else conclusion(said)
    if not last:
        return False
    given, wanted = (not whole and _stated_quantity(said)) or as_quantity(last), as_quantity(expected)
    if not units_agree(given, wanted):
        return False
    first, second = as_number(given.amount), as_number(wanted.amount)
    if first is not None and second is not None:
        return (
            _rounds_to(given, first, second)
            or _rounds_to(wanted, second, first)
            or _equal_as_percent(given, first, wanted, second)
        )
    pair = _to_latex(given.amount), _to_latex(wanted.amount)
    if any(pattern.search(side) for pattern in (_PROSE, _SIDE_BY_SIDE, _POWER_TOWER) for side in pair):
        return False
    return pair[0].replace(" ", "") == pair[1].replace(" ", "") or pair


def are_equivalent(answer: str, truth: str) -> bool:
    """Compare two LaTeX expressions with math-verify. It may hang, so call it only in the sandbox."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    # Units are off: math-verify would also strip trailing variables that are spelled like one.
    rules = NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    config = [LatexExtractionConfig(normalization_config=rules)]
    expected, given = (
        parse(f"\\boxed{{{side}}}", config, "no_fallback", "first_match", parsing_timeout=None)
        for side in (truth, answer)
    )
    return verify(expected, given, timeout_seconds=None)


def _to_latex(text: str) -> str:
    for pattern, replacement in _TO_LATEX:
        text = pattern.sub(replacement, text)
    return text


def _rounds_to(written: Quantity, value: Fraction, other: Fraction) -> bool:
    """Return whether a long decimal equals `other`, a non-terminating fraction, up to its last digit."""
    decimals = re.fullmatch(r"-?\d*\.(\d+)", written.amount)
    endless = 10**40 % other.denominator != 0
    if (
        not decimals
        or not endless
        or len(written.amount.replace(".", "").lstrip("-0")) < _DIGITS_FOR_A_FRACTION
    ):
        return False
    return abs(value - other) < max(Fraction(1, 10 ** len(decimals[1])), abs(other) / 10**15)


def _equal_as_percent(given: Quantity, first: Fraction, wanted: Quantity, second: Fraction) -> bool:
    return first / (100 if given.unit == "%" else 1) == second / (100 if wanted.unit == "%" else 1)
