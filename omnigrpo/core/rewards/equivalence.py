"""The mathematical check. Numbers and words are settled at once; only expressions reach math-verify."""

import re
from fractions import Fraction

from omnigrpo.core.rewards.exact import conclusion, stated_quantity
from omnigrpo.core.rewards.values import Quantity, as_number, as_quantity, normalise, units_agree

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


def quick_verdict(answer: str, truth: str) -> bool | tuple[str, str]:
    """For answers that are not exactly equal: a verdict, or the two LaTeX expressions that decide it."""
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
    given, wanted = (not whole and stated_quantity(said)) or as_quantity(last), as_quantity(expected)
    if not units_agree(given, wanted):
        return False
    first, second = as_number(given.amount), as_number(wanted.amount)
    if first is not None and second is not None:
        return (
            _rounds_to(given, first, second)
            or _rounds_to(wanted, second, first)
            or _is_share(given, first, wanted, second)
        )
    pair = _to_latex(given.amount), _to_latex(wanted.amount)
    if any(pattern.search(side) for pattern in (_PROSE, _SIDE_BY_SIDE, _POWER_TOWER) for side in pair):
        return False
    return pair[0].replace(" ", "") == pair[1].replace(" ", "") or pair


def are_equivalent(answer: str, truth: str) -> bool:
    """May never return, so it runs only in the sandbox."""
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
    """Whether a long decimal is `other`, a fraction that no decimal writes out, to its last digit."""
    decimals = re.fullmatch(r"-?\d*\.(\d+)", written.amount)
    endless = 10**40 % other.denominator != 0
    if (
        not decimals
        or not endless
        or len(written.amount.replace(".", "").lstrip("-0")) < _DIGITS_FOR_A_FRACTION
    ):
        return False
    return abs(value - other) < max(Fraction(1, 10 ** len(decimals[1])), abs(other) / 10**15)


def _is_share(given: Quantity, first: Fraction, wanted: Quantity, second: Fraction) -> bool:
    return first / (100 if given.unit == "%" else 1) == second / (100 if wanted.unit == "%" else 1)
