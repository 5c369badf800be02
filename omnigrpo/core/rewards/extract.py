"""Extracts the final answer from a response, without looking at the expected answer."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter

from omnigrpo.core.rewards.values import as_words

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_BRACES = re.compile(r"\\boxed\s?\{|\\.|[{}]", re.DOTALL)
_STRAY_TAG = re.compile(r"</?(?:think|answer)>", re.IGNORECASE)
_ANNOUNCED = re.compile(
    r"\banswer\**(?: (?:is|would be|should be)\b\**\s?:?|\s?[:：=])\**|答案[是为:：]+", re.IGNORECASE
)
# A full stop after a lone letter marks an option, as in "B. seven".
_SENTENCE_END = re.compile(r"(?<=[.!?。])(?<!\b[A-Z]\.)\s+|\n")
_SECOND_THOUGHTS = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|actually|wait|also|could|might|wrong)\b", re.IGNORECASE
)
_OPENING_ANSWER = re.compile(r"(?i:\byes\b|\bno\b(?! [a-z])|-?\d[\d.,/]*)[.!]?|\b[A-H]\b(?! [a-z])")
_SIGN_OFF = re.compile(r"^(?:I hope|Hope|Let me know|Feel free)\D*$")
_LONGEST_LIST_ITEM = 2  # words
_TAIL = 2000  # characters at the end of a response that are searched for a stated answer


def final_answer(response: str) -> str | None:
    """Return the content of the last answer tag or box or, without either, the last stated answer."""
    marked = marked_answer(response)
    return (_stated_answer(response) if marked is None else marked) or None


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


def _stated_answer(response: str) -> str | None:
    reasoning, _, reply = response.rpartition("</think>")
    text = _STRAY_TAG.sub("\n", reply if reply.strip() else reasoning)[-_TAIL:]
    _, *announced = _ANNOUNCED.split(text)
    if announced:
        first, *rest = _sentences(announced[-1]) or [""]
        return None if any(_SECOND_THOUGHTS.search(it) or _is_list_item(it) for it in rest) else first
    *earlier, last = [it for it in _sentences(text) if not _SIGN_OFF.search(it)] or [""]
    if earlier and _OPENING_ANSWER.fullmatch(earlier[0]):  # and then an explanation
        explanation = " ".join([*earlier[1:], last])
        another = _OPENING_ANSWER.search(f"{explanation} {as_words(explanation)}")
        if not another and not _SECOND_THOUGHTS.search(explanation):
            return None if _is_list_item(last) else earlier[0]
    return None if earlier and _is_list_item(earlier[-1]) and _is_list_item(last) else last


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if any(map(str.isalnum, sentence))]


def _is_list_item(sentence: str) -> bool:
    return len(sentence.split()) <= _LONGEST_LIST_ITEM and not sentence.endswith(":")
