"""Translates between GPT-OSS's channels and the think block that rewards and warm-up targets have."""

import re

CHANNEL, MESSAGE, NEXT = "<|channel|>", "<|message|>", "<|end|><|start|>assistant"
_FINAL = re.compile(re.escape(CHANNEL) + r"final\b[^<]*(?:<\|constrain\|>[^<]*)?" + re.escape(MESSAGE))
_HEADER = re.compile(r"(?:<\|start\|>[^<]*)?<\|channel\|>.*?<\|message\|>|<\|end\|>", re.DOTALL)


def from_channels(response: str) -> str:
    """Return the final channel after a think block of the rest, which stays open if there is no final one."""
    before, *finals = _FINAL.split(response, maxsplit=1)
    # A tag that the model writes while it thinks must not pass for one of the think block's own.
    thought = re.sub(r"(</?)think>", r"\1 think>", _HEADER.sub("", before.removesuffix(NEXT)))
    if not finals:
        return f"<think>{thought}"
    return f"<think>{thought}</think>" * bool(before) + finals[0].partition("<|end|>")[0]


def as_graded(response: str) -> str:
    """Return a response from a user's file as rewards read it, whether or not it is written in channels."""
    return from_channels(response.removesuffix("<|return|>")) if response.startswith(CHANNEL) else response


def to_channels(response: str) -> list[tuple[str, str]]:
    """Return each message's header and text."""
    thought, closed, answer = response.removeprefix("<think>").partition("</think>")
    final = f"{CHANNEL}final{MESSAGE}"
    if not closed:
        return [(final, response)]
    return [(f"{CHANNEL}analysis{MESSAGE}", thought.strip()), (NEXT + final, answer.lstrip())]
