"""Each answer format's instruction and its check, kept together so that they cannot disagree."""

import contextlib
import re

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.boxes import UnreadableAnswerError, as_response, coordinates_instruction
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
    """Return the line that asks for what the rewards check."""
    text = (_THINKING_INSTRUCTION if settings.think else "") + _ANSWER_INSTRUCTIONS[settings.answer_format]
    coordinates = f" {coordinates_instruction(settings.iou)}" if "iou" in settings.used() else ""
    return text[0].upper() + text[1:] + coordinates


def right_response(example: Example, settings: RewardSettings, opens_thinking: bool = False) -> str:
    """Return the row's answer as a response in the format that is asked for."""
    answer = example.answer
    with contextlib.suppress(UnreadableAnswerError):  # grading it says why
        answer = (as_response(example, settings.iou) if "iou" in settings.used() else "") or answer
    thought = ("" if opens_thinking else "<think>") + "I look at it.</think>\n"
    marked = {"bare": answer, "tags": f"<answer>{answer}</answer>", "boxed": f"\\boxed{{{answer}}}"}
    return thought * (settings.think or opens_thinking) + marked[settings.answer_format]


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
