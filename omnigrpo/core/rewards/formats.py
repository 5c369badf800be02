"""Each answer format's instruction and its check, kept together so that they cannot disagree."""

import re

from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.extract import box_spans

_ANSWER_INSTRUCTIONS = {
    "bare": "give a very brief answer.",
    "tags": "give the final answer, and nothing else, between <answer> and </answer>.",
    "boxed": "put the final answer in \\boxed{}.",
}
_THINKING_INSTRUCTION = "Reason step by step between <think> and </think>, then "
_TAG = re.compile(r"</?(?:think|answer)>")
_LONGEST_BARE_ANSWER = 8  # words


def instruction(settings: RewardSettings) -> str:
    """Return the line that is appended to every question."""
    text = (_THINKING_INSTRUCTION if settings.think else "") + _ANSWER_INSTRUCTIONS[settings.answer_format]
    return text[0].upper() + text[1:]


def is_formatted(response: str, settings: RewardSettings, opens_thinking: bool) -> bool:
    """Check for one think block, if asked for or opened by the chat template, then exactly one answer."""
    text = response.strip()
    if opens_thinking or text.startswith("<think>"):
        thought, closed, text = text.removeprefix("<think>").partition("</think>")
        if not closed or "<think>" in thought:
            return False
    elif settings.think:
        return False
    text = text.strip()
    tags = _TAG.findall(text)
    match settings.answer_format:
        case "tags":
            inside = text.partition("<answer>")[2].removesuffix("</answer>")
            return tags == ["<answer>", "</answer>"] and text.endswith("</answer>") and bool(inside.strip())
        case "boxed":
            has_one = not tags and text.count("\\boxed") == 1
            return has_one and any(text[inside].strip() for _, inside in box_spans(text))
        case "bare":
            return not tags and "\n" not in text and 0 < len(text.split()) <= _LONGEST_BARE_ANSWER
