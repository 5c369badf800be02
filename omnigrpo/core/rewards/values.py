"""Normalises a short answer to text, a number or a quantity, however it is written."""

import re
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_DIGITS = "one|two|three|four|five|six|seven|eight|nine"
_SMALL = f"zero|{_DIGITS}|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split("|"))}
_NUMBER_WORDS |= {word: 20 + 10 * step for step, word in enumerate(_TENS.split("|"))}
_SPELLED = re.compile(rf"\b(?:({_TENS})(?:[ -]({_DIGITS}))?|({_SMALL}))\b")
_UNITS = {
    "°": "°|degrees?|deg|度",
    "%": "%|percent",
    "mm": "mm|millimet(?:er|re)s?|毫米",
    "cm": "cm|centimet(?:er|re)s?|厘米",
    "dm": "dm|分米",
    "km": "km|kilomet(?:er|re)s?|千米",
    "m": "m|met(?:er|re)s?|米",
    "in": "inch(?:es)?",
    "ft": "ft|foot|feet",
    "mi": "miles?|海里",
    "kg": "kg|kilograms?",
    "g": "grams?",
    "s": "sec(?:ond)?s?",
    "min": "min(?:ute)?s?",
    "h": "hours?",
    "$": "dollars?",
    "¢": "cents?",
    "": "units?",
}
_UNIT = re.compile(
    r"(?:(?<=[\d})π])|(?<=\s)|(?<=\\pi))(?P<square>square |sq\.? |平方)?(?:"
    + "|".join(f"(?P<unit{index}>{spellings})" for index, spellings in enumerate(_UNITS.values()))
    + r")(?:\^\{?(?P<power>[23])\}?)?$"
)
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
_NUMBER = re.compile(rf"[-+]?(?:{_DECIMAL})(?:e[-+]?\d{{1,2}})?")
_SCIENTIFIC = re.compile(
    rf"([-+]?(?:{_DECIMAL})) ?(?:\\times|\\cdot|[×·*x]) ?10\^[{{(]?([-+]?\d{{1,3}})[}})]?"
)
_RATIO = re.compile(rf"([-+]?)(?:({_DECIMAL}) ?/ ?({_DECIMAL})|\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}})")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|up|normal)?|math(?:rm|bf|it|sf)|mbox)\s?\{([^{}]*)\}"
_ANGLE = re.compile(r"(?:\\angle|∠) ?([a-z]{3})(?![a-z])")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (TEXT_COMMAND, r" \1 "),
        (r"(?<=\d)(?:,\\! ?|\\,)(?=\d{3}(?!\d))", ","),  # between thousands
        (r"\\(?:display|text)style|(?<=\d)~(?=[ a-z\\])", " "),
        (r"\^\s?\{?\\circ\}?|\\degree", "°"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"\{,\}", ","),
        (r"(?<!\\)\\[,;!: ]|\\left(?![a-z])|\\right(?![a-z])|(?<!\\)\\[()\[\]]|\\?\$|`", " "),
        (r"(?<![\w)}])\*\*|\*\*(?![\w({])", ""),  # bold, not a power
        (r"[−–]", "-"),
        (r"⁄", "/"),
        (r"\s+", " "),
    )
]


class Quantity(NamedTuple):
    amount: str  # a number or an expression
    unit: str


def clean(text: str) -> str:
    """Strip markup, quotes and closing punctuation. Signs, decimal points and case are kept."""
    # NFKC alone would turn 2² into 22, and 1½ into 11/2.
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = unicodedata.normalize("NFKC", text.replace("º", "°"))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.lstrip(" \"'“”*").rstrip(" \"'“”*.。,;")
    return text.rstrip("!") if text[-2:-1].isalpha() else text


def as_words(text: str) -> str:
    """Normalise cleaned text for comparison: lower case, digits for number words, and yes for true."""
    text = re.sub(r"^(?:an?|the) (?=[a-z]{2})", "", text.casefold())
    text = _SPELLED.sub(lambda match: str(sum(_NUMBER_WORDS[word] for word in match.groups() if word)), text)
    text = re.sub(r"^(?:minus |negative |- )(?=\d)", "-", text)
    text = _ANGLE.sub(
        lambda match: rf"\angle {min(match[1], match[1][::-1])}", text
    )  # only its vertex is fixed
    return {"true": "yes", "false": "no", "none": "0"}.get(text, text).replace("grey", "gray")


@lru_cache(maxsize=1024)
def normalise(text: str) -> str:
    return as_words(clean(text))


def as_quantity(text: str) -> Quantity:
    if not (match := _UNIT.search(text)) or not (amount := text[: match.start()].strip()):
        return Quantity(text, "")
    unit = next(name for index, name in enumerate(_UNITS) if match[f"unit{index}"])
    return Quantity(amount, unit and unit + (match["power"] or ("2" if match["square"] else "")))


def as_number(text: str) -> Fraction | None:
    """Parse a decimal or a ratio as an exact fraction, so that different decimals are never equal."""
    if _NUMBER.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(match[1].replace(",", "")) * Fraction(10) ** int(match[2])
    if match := _RATIO.fullmatch(text):
        top, bottom = (Fraction(part.replace(",", "")) for part in match.groups()[1:] if part)
        return (-top if match[1] == "-" else top) / bottom if bottom else None
    return None


def paired_items(said: str, expected: str) -> list[tuple[str, str]] | None:
    """Pair two lists' items in order. Return None unless both are lists, and [] if they cannot be equal."""
    (given_brackets, given), (brackets, wanted) = _as_list(said), _as_list(expected)
    if min(len(given), len(wanted)) < 2:
        return None
    is_another_interval = len(wanted) == 2 and "" != brackets != given_brackets != ""
    return [] if is_another_interval or len(given) != len(wanted) else list(zip(given, wanted, strict=True))


def _as_list(text: str) -> tuple[str, list[str]]:
    """Return a list's outer brackets, and the items between its own commas."""
    if as_number(as_quantity(text).amount) is not None:  # its commas are between thousands
        return "", []
    if len(text) > 1 and text[0] in "([" and text[-1] in ")]" and (items := _split(text[1:-1])):
        return text[0] + text[-1], items
    return "", _split(text)


def _split(text: str) -> list[str]:
    items, depth = [""], 0
    for character in text:
        if (depth := depth + (character in "([{") - (character in ")]}")) < 0:
            return []
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def units_agree(first: Quantity, second: Quantity) -> bool:
    """Return whether the units are the same, or one of them is left out."""
    return not first.unit or not second.unit or first.unit == second.unit
