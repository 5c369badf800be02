"""Extracts the final answer from a response, without looking at the expected answer."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter

from omnigrpo.core.rewards.values import TEXT_COMMAND, as_words

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_BRACES = re.compile(r"\\boxed\s?\{|\\.|[{}]", re.DOTALL)
_STRAY_TAG = re.compile(r"</?answer>", re.IGNORECASE)
_ANNOUNCED = re.compile(
    r"\banswer\**(?: (?:is|would be|should be)\b\**\s?:?|\s?[:：=])\**|答案[是为:：]+", re.IGNORECASE
)
# A full stop after a lone letter marks an option, as in "B. seven".
_SENTENCE_END = re.compile(r"(?<=[.!?。])(?<!\b[A-Z]\.)\s+|\n")
_SECOND_THOUGHTS = re.compile(
    r"(?i:\b(?:maybe|perhaps|possibly|alternatively|actually|wait|instead)\b|^\W*(?:or|also)\b|[,;(] ?or\b"
    r"|\b(?:could|might|may|can)(?: also| equally| just as well)? be\b|\bmight\b"
    r"|\balso (?:correct|right|possible|valid|acceptable|true|works|fits|an answer)\b"
    r"|\b(?:that|this|it|i)(?:'s| is| was| am) (?:wrong|incorrect|not right)\b)"
    r"|(?i:\b(?:or|also) (?:it is |it's |option )?)\(?(?:-?\d|[A-J]\b|(?i:yes|no)\b(?! [a-z]))"
)
_REASON = re.compile(r",? (?:because|since|due to|given that)\b|, (?:as|which)\b", re.IGNORECASE)
_OPENING_ANSWER = re.compile(r"(?i:\byes\b|\bno\b(?! [a-z])|-?\d[\d.,/]*)[.!]?|\b[A-H]\b(?! [a-z])")
_VERDICT = re.compile(r"\b(yes|no)\b(?! [a-z])", re.IGNORECASE)
_OPTION_LINE = re.compile(r"\W*\(?([A-J])[.):] ")
_SIGN_OFF = re.compile(
    r"^(?:I hope|Hope|Let me know|Please let me know|Feel free|If you (?:have|need|want)"
    r"|(?:Is there anything|Would you like|Do you (?:have|need|want))\b(?=.*\?$))\D*$"
)
_LONGEST_LIST_ITEM = 2  # words
_TAIL = 2000  # characters at the end of a response that are searched for a stated answer


def final_answer(response: str) -> str | None:
    """Return the last answer tag or box outside the reasoning or, without either, the last stated answer."""
    reply = without_reasoning(response)
    marked = marked_answer(reply)
    return (_stated_answer(reply) if marked is None else marked) or None


def whole_answer(response: str) -> str:
    """Return the marked or announced answer, or else all that is not reasoning. It may be many lines."""
    reply = without_reasoning(response)
    marked = marked_answer(reply)
    return (_ANNOUNCED.split(reply)[-1] if marked is None else marked).strip()


def without_reasoning(response: str, opens_thinking: bool = False) -> str:
    """Remove the reasoning, also if it was cut off. With `opens_thinking`, the prompt has begun it."""
    first, closed, _ = response.partition("</think>")
    is_open = opens_thinking or (closed and "<think>" not in first)
    before = "" if is_open else response.partition("<think>")[0]
    after = response.rpartition("</think>")[2].partition("<think>")[0] if closed else ""
    return after.strip() or before.strip()


def without_reason(answer: str) -> str:
    """Cut a closing reason, as in "C because the tail is bushy", unless it offers another answer."""
    reason = _REASON.search(answer)
    return (
        answer[: reason.start()] if reason and not _SECOND_THOUGHTS.search(answer[reason.end() :]) else answer
    )


def marked_answer(text: str) -> str | None:
    tags = ((match.end(), slice(*match.span(1))) for match in _TAGGED.finditer(text))
    if not (last := max(chain(tags, box_spans(text)), key=itemgetter(0), default=None)):
        return None
    content = text[last[1]]
    inner = list(islice(box_spans(content), 2))
    return (content[inner[0][1]] if len(inner) == 1 else content).strip()


def box_spans(text: str) -> Iterator[tuple[int, slice]]:
    """Yield each closed box's end and content, as a slice: copying nested boxes takes quadratic memory."""
    if "\\boxed" not in text:
        return
    opened: list[int | None] = []  # where a box's content starts; None for a plain brace
    for token in _BRACES.finditer(text):
        if token[0] == "{" or token[0].startswith("\\boxed"):
            opened.append(None if token[0] == "{" else token.end())
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            yield token.end(), slice(start, token.start())


def _stated_answer(reply: str) -> str | None:
    text = re.sub(TEXT_COMMAND, r" \1 ", _STRAY_TAG.sub("\n", reply)[-_TAIL:])
    _, *announced = _ANNOUNCED.split(text)
    if announced:
        first, *rest = _sentences(announced[-1]) or [""]
        is_hedged = any(_SECOND_THOUGHTS.search(it) or _is_list_item(it) for it in rest)
        return None if is_hedged or _are_options(first, *rest[:1]) else first
    *earlier, last = _sentences(text) or [""]
    if earlier and _is_explained(earlier[0], " ".join([*earlier[1:], last])):
        return None if _is_list_item(last) else earlier[0]
    is_listed = earlier and (_are_options(earlier[-1], last) or all(map(_is_list_item, (earlier[-1], last))))
    return None if is_listed else last


def _is_explained(opening: str, rest: str) -> bool:
    """Whether a response opens with its answer, and what follows offers no other."""
    if any(map(_SECOND_THOUGHTS.search, _sentences(rest))):
        return False
    if verdict := _VERDICT.match(opening):
        return {word.lower() for word in _VERDICT.findall(rest)} <= {verdict[1].lower()}
    return bool(_OPENING_ANSWER.fullmatch(opening)) and not _OPENING_ANSWER.search(f"{rest} {as_words(rest)}")


def _sentences(text: str) -> list[str]:
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(text))
    return [it for it in sentences if any(map(str.isalnum, it)) and not _SIGN_OFF.search(it)]


def _are_options(*sentences: str) -> bool:
    return len({match[1] for it in sentences if (match := _OPTION_LINE.match(it))}) > 1


def _is_list_item(sentence: str) -> bool:
    return len(sentence.split()) <= _LONGEST_LIST_ITEM and not sentence.endswith(":")
