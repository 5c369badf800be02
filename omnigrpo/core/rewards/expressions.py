"""The `math` check. It settles numbers and words itself, and gives math-verify only expressions."""

import re
from fractions import Fraction
from typing import Any

from omnigrpo.core.rewards.checks import conclusion, is_exact, stated_quantity
from omnigrpo.core.rewards.values import (
    Quantity,
    as_number,
    as_quantity,
    normalise,
    paired_items,
    units_agree,
)

type Comparison = tuple[tuple[str, str], ...]  # pairs of LaTeX expressions, which must all be equivalent

WARM_UP = (
    (r"\frac{\sqrt{2}}{2}\pi + x^2", r"0.5 \cdot (1 - y)"),
)  # the parser builds its tables on first use
_RELATIVE_TOLERANCE = 1e-5
_RANGE = re.compile(r"[<>≤≥±]|\\(?:pm|leq?|geq?)\b")
_ASKS_FOR_A_SET = re.compile(
    r"\b(?:solutions?|solve|roots|zero(?:e?s)|values|any order|(?:find|list|name) all|set of)\b",
    re.IGNORECASE,
)
_ASKS_FOR_AN_ORDER = re.compile(r"(?<!any )\border|\bsort|\bfrom \w+ to\b|respectively", re.IGNORECASE)
# LaTeX would read their letters as a product, in which the order does not matter.
_ORDERED_NAME = re.compile(r"\\(?:angle [a-z]+|(?:vec|overrightarrow) ?\{[a-z]+\})")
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


def quick_verdict(answer: str, truth: str, question: str = "") -> bool | Comparison:
    """Compare unequal answers without sympy. Return a verdict, or the expressions on which it depends."""
    if max(len(answer), len(truth)) > _LONGEST_EXPRESSION:
        return False
    said, expected = normalise(answer), normalise(truth)
    if paired_items(expected, expected) and _is_ordered(expected, question) and not _RANGE.search(said):
        items = paired_items(said, expected) or []
        if re.search(r"\bis\b|:", said):
            items = paired_items(conclusion(said) or "", expected) or []
        return bool(items) and _all([is_exact(*pair) or quick_verdict(*pair) for pair in items])
    return _value_verdict(said, expected)


def _value_verdict(said: str, expected: str) -> bool | Comparison:
    if _ORDERED_NAME.findall(said) != _ORDERED_NAME.findall(expected) and _ORDERED_NAME.search(expected):
        return False
    if not (_MATHEMATICAL.search(said) and _MATHEMATICAL.search(expected)):
        return False
    if _NOT_ARITHMETIC.fullmatch(expected):
        return False
    whole = "=" in expected or _RANGE.search(expected)  # an equation or a range is the answer
    last = said if whole else conclusion(said)
    if not last:
        return False
    given, wanted = (not whole and stated_quantity(said)) or as_quantity(last), as_quantity(expected)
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
    return pair[0].replace(" ", "") == pair[1].replace(" ", "") or (pair,)


def _is_ordered(expected: str, question: str) -> bool:
    """Whether a list must keep its order. Only the bare solutions of an equation need not."""
    is_bare = not expected.startswith(("(", "["))
    is_a_set = "=" in expected or (
        _ASKS_FOR_A_SET.search(question) and not _ASKS_FOR_AN_ORDER.search(question)
    )
    return not (is_bare and is_a_set)


def _all(verdicts: list[bool | Comparison]) -> bool | Comparison:
    return all(verdicts) and (tuple(pair for it in verdicts if isinstance(it, tuple) for pair in it) or True)


def are_equivalent(comparison: Comparison) -> bool:
    """Compare LaTeX expressions with math-verify. It may hang, so call it only in the sandbox."""
    return all(_is_equivalent(answer, truth) for answer, truth in comparison)


def _is_equivalent(answer: str, truth: str) -> bool:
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
    return verify(expected, given, timeout_seconds=None) and _sizes_agree(expected[0], given[0])


def _sizes_agree(*sides: Any) -> bool:
    """Compare relatively. math-verify rounds to six decimals, which makes all small numbers equal."""
    from sympy import Equality, Expr, Rational

    sides = tuple(it.rhs if isinstance(it, Equality) and it.lhs.is_Symbol else it for it in sides)
    if not all(isinstance(it, Expr) and not it.is_Matrix for it in sides):
        return True
    symbols = sorted({symbol for it in sides for symbol in it.free_symbols}, key=str)
    point = {symbol: Rational(13 + 4 * place, 10) for place, symbol in enumerate(symbols)}
    try:
        first, second = (complex(it.doit().subs(point).evalf(30)) for it in sides)
    except (TypeError, OverflowError):  # it has no finite value
        return True
    largest = max(abs(first), abs(second))
    return not 1e-100 < largest < 1e-2 or abs(first - second) <= _RELATIVE_TOLERANCE * largest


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
