"""Reads a chat as OpenAI, ShareGPT, LLaVA, ms-swift, TRL and verl store one."""

from dataclasses import dataclass

from omnigrpo.core.data.rows import Drop, Reason, listed_in
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Turn

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_IMAGE_KEYS = ("image_url", "image", "url", "path")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Chat:
    history: tuple[Turn, ...]
    question: str  # the last user turn
    reply: str | None  # the assistant's turn after it
    images: tuple[object, ...]  # one for each image part; None where it leaves that to a column of images


def read_chat(value: object) -> Chat | None:
    """Return the chat in a cell, or None if it holds something else."""
    if not (messages := _messages(listed_in(value))):
        return None
    images: list[object] = []
    turns = [_turn(message, images) for message in messages]
    reply = turns.pop().text if turns[-1].role == "assistant" else None
    if not turns or turns[-1].role != "user":
        raise Drop(Reason.NO_QUESTION, "its chat ends in no user turn")
    history = tuple(turn for turn in turns[:-1] if turn.text or turn.role != "system")
    return Chat(history, turns[-1].text, reply, tuple(images))


def reply_text(value: object) -> object:
    """Return the text of a completion that is a list of messages, as TRL's are. Return all else as it is."""
    return _turn(messages[-1], []).text if (messages := _messages(value)) else value


def is_chat(value: object) -> bool:
    return bool(_messages(listed_in(value)))


def last_reply(chat: object) -> str | None:
    """Return the assistant's turn that ends a chat, with its reasoning if the message holds that apart."""
    message = _messages(listed_in(chat))[-1]
    if _ROLES.get(_speaker(message)) != "assistant":
        return None
    text, thought = _turn(message, []).text, next(filter(None, map(message.get, _REASONING_KEYS)), None)
    return f"<think>{thought.strip()}</think>\n{text}" if text and isinstance(thought, str) else text


def earlier_turns(system: object, pairs: object) -> tuple[Turn, ...]:
    """Return the turns in a `system` column, and in ms-swift's `history` of [query, response] pairs."""
    turns = [Turn("system", system.strip())] if isinstance(system, str) and system.strip() else []
    for pair in listed if isinstance(listed := listed_in(pairs), list) else ():
        match pair:
            case [str(query), str(response)]:
                turns += [Turn("user", query), Turn("assistant", response)]
    return tuple(turns)


def _messages(value: object) -> list[dict[str, object]]:
    if not (isinstance(value, list) and value and all(isinstance(it, dict) for it in value)):
        return []
    if value[0].keys() & {"role", "from"}:
        return value
    # Each record may also be an exchange, such as {"user": ..., "assistant": ...}.
    said = (it for pair in value for it in sorted(pair.items(), key=lambda it: _ROLES.get(it[0]) != "user"))
    return [{"role": role, "content": text} for role, text in said if role in _ROLES]


def _speaker(message: dict[str, object]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _turn(message: dict[str, object], images: list[object]) -> Turn:
    if (speaker := _speaker(message)) not in _ROLES:
        raise Drop(Reason.MALFORMED, f"its chat has the role {speaker!r}; use system, user or assistant")
    if message.get("tool_calls"):
        raise Drop(Reason.MALFORMED, "its chat calls tools, which are not supported")
    content = message.get("content", message.get("value"))
    text = ""
    for part in content if isinstance(content, list) else [content or ""]:
        piece = _part(part, images)
        is_after_text = text and IMAGE_PLACEHOLDER not in (piece, text[-len(IMAGE_PLACEHOLDER) :])
        text += f"\n{piece}" if is_after_text and not text[-1].isspace() else piece
    return Turn(_ROLES[speaker], text.replace("\r\n", "\n").strip())


def _part(part: object, images: list[object]) -> str:
    match part:
        case str() | int() | float():
            return str(part)
        case {"type": "image" | "image_url" | "input_image"} | {"image": str() | bytes() | dict()}:
            images.append(next(filter(None, map(part.get, _IMAGE_KEYS)), None))  # type: ignore[attr-defined]
            return IMAGE_PLACEHOLDER
        case {"text": str(text)}:
            return text
    kind = part.get("type") if isinstance(part, dict) else part
    raise Drop(Reason.MALFORMED, f"its chat has a part that is neither text nor an image: {kind}")
