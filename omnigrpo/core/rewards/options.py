"""The `choice` check: one of a question's options, named by its letter, its text or both."""

import re
from functools import lru_cache

from omnigrpo.core.rewards.checks import HEDGE, LONGEST_ANSWER, conclusion, is_exact, is_same_text
from omnigrpo.core.rewards.values import clean, normalise

type Options = dict[str, str]  # by letter

_LISTED = re.compile(r"(?:^|(?<=\s))(?:\(([A-Z])\)[.:]?|([A-Z])[.):]) *")
_LETTER = r"(?:(?:option|choice) )?\(?([a-j])"
_NAMED = re.compile(rf"{_LETTER}(?:\)?|(?:\)[.:]?|[.:]) (.+))", re.IGNORECASE)
_DESCRIBED = re.compile(rf"{_LETTER}\)?(?: ?\((.+)\)|(?:,| -| —) (.+)| (.+))", re.IGNORECASE)
_ANOTHER_OPTION = re.compile(r"(?<![\w'’])(?:[B-HJ]|A(?! [a-z]))(?![\w'’])|\bor\b|(?<!\w)[a-j](?:[.)]|$)")
_CONCLUDED = re.compile(r"[^,;]*?\b(?:is|choose):? (.+)")


@lru_cache(maxsize=256)
def listed_options(question: str) -> Options:
    """Return the question's options, from the last run of labels that goes A, B, C."""
    labels = list(_LISTED.finditer(question))
    ends = [label.start() for label in labels[1:]] + [len(question)]
    runs: list[Options] = [{}]
    for label, end in zip(labels, ends, strict=False):
        if (letter := label[1] or label[2]) == "A":
            runs.append({})
        if letter == chr(ord("A") + len(runs[-1])):
            runs[-1][letter] = question[label.end() : end].strip().partition("\n")[0]
    return next((run for run in reversed(runs) if len(run) > 1), {})


def chosen_option(answer: str, options: Options) -> str | None:
    """Return the letter of the one option that an answer names."""
    if len(answer) > LONGEST_ANSWER:
        return None
    text = clean(answer)
    if text.strip("()").upper() in options:
        return text.strip("()").upper()
    if _NAMED.fullmatch(text):
        return _by_letter(text, options)
    if len(by_text := _by_text(text, options)) == 1:
        return by_text[0]
    if letter := _by_letter(text, options):
        return letter
    if (concluded := _NAMED.fullmatch(conclusion(text.casefold()) or "")) and not concluded[2]:
        return concluded[1].upper()
    sentence = _CONCLUDED.fullmatch(text)
    is_plain = sentence and not HEDGE.search(text[: sentence.start(1)].casefold())
    return _by_letter(sentence[1], options) if sentence and is_plain else None


def fits_another_option(answer: str, truth: str, options: Options) -> bool:
    """Whether an answer that passes for the right option's text, as "Yes" may, fits a wrong one as well."""
    right = [letter for letter, option in options.items() if is_same_text(truth, option)]
    return bool(right) and not set(_by_text(answer, options)) <= set(right)


def _by_text(text: str, options: Options) -> list[str]:
    same = [letter for letter, option in options.items() if is_same_text(text, option)]
    return same or [letter for letter, option in options.items() if is_exact(text, option)]


def _by_letter(text: str, options: Options) -> str | None:
    """Read a letter, unless what follows it is another option or takes it back."""
    if not (match := _NAMED.fullmatch(text) or _DESCRIBED.fullmatch(text)):
        return None
    letter, description = match[1].upper(), next(filter(None, match.groups()[1:]), "")
    if not description or letter in (described := _by_text(description, options)):
        return letter
    words = f" {re.sub(r'[(),;]', ' ', normalise(description))} "
    others = (f" {normalise(option)} " for other, option in options.items() if other != letter)
    if described or _ANOTHER_OPTION.search(description) or any(other in words for other in others):
        return None
    if match.re is _NAMED:
        return letter
    # "A (5 cm)" names an option, but "a cat" and "a (b + c)" do not.
    is_a_label = match[1].isupper() and not match[4] and not HEDGE.search(description.casefold())
    return letter if is_a_label else None
