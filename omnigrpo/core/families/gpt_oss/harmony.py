"""Translates between GPT-OSS's channels and the think block that rewards and warm-up targets have."""

import re

CHANNEL, MESSAGE, NEXT = "<|channel|>", "<|message|>", "<|end|><|start|>assistant"
_FINAL = re.compile(re.escape(CHANNEL) + r"final\b[^<]*(?:<\|constrain\|>[^<]*)?" + re.escape(MESSAGE))
_HEADER = re.compile(r"(?:<\|start\|>[^<]*)?<\|channel\|>.*?<\|message\|>|<\|end\|>", re.DOTALL)


def from_channels(response: str) -> str:
    """Return the final channel after a think block of the rest, which stays open if there is no final one."""
    if CHANNEL not in response:
        return response
    before, *finals = _FINAL.split(response, maxsplit=1)
    # A tag that the model writes while it thinks must not pass for the end of its thinking.
    thought = _HEADER.sub("", before.removesuffix(NEXT)).replace("</think>", "</ think>")
    if not finals:
        return f"<think>{thought}"
    return f"<think>{thought}</think>" * bool(before) + finals[0].removesuffix("<|end|>")


def to_channels(response: str) -> list[tuple[str, str]]:
    """Return each message's header and text."""
    thought, closed, answer = response.removeprefix("<think>").partition("</think>")
    final = f"{CHANNEL}final{MESSAGE}"
    if not closed:
        return [(final, response)]
    return [(f"{CHANNEL}analysis{MESSAGE}", thought.strip()), (NEXT + final, answer.lstrip())]
