"""The multiple-choice check: one option, named by its letter or by its text."""

import re

from omnigrpo.core.rewards.exact import LONGEST_ANSWER, conclusion, is_exact
from omnigrpo.core.rewards.values import clean

_LISTED = re.compile(r"(?:^|(?<=\s))(?:\(([A-J])\)[.:]?|([A-J])[.):]) *")
_NAMED = re.compile(r"(?:(?:option|choice) )?\(?([a-j])(?:\)?|(?:\)[.:]?|[.:]) (.+))", re.IGNORECASE)
_ANOTHER_OPTION = re.compile(r"(?<![\w'’])(?:[B-HJ]|A(?! [a-z]))(?![\w'’])|\bor\b|(?<!\w)[a-j](?:[.)]|$)")


def is_right_choice(answer: str, truth: str, question: str) -> bool:
    options = listed_options(question)
    expected = chosen_option(truth, options)
    return expected is not None and chosen_option(answer, options) == expected


def listed_options(question: str) -> dict[str, str]:
    """The question's options by letter: the last run of labels that goes A, B, C."""
    labels = list(_LISTED.finditer(question))
    ends = [label.start() for label in labels[1:]] + [len(question)]
    runs: list[dict[str, str]] = [{}]
    for label, end in zip(labels, ends, strict=False):
        if (letter := label[1] or label[2]) == "A":
            runs.append({})
        if letter == chr(ord("A") + len(runs[-1])):
            runs[-1][letter] = question[label.end() : end].strip().partition("\n")[0]
    return next((run for run in reversed(runs) if len(run) > 1), {})


def chosen_option(answer: str, options: dict[str, str]) -> str | None:
    if len(answer) > LONGEST_ANSWER:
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
