"""Replacing a part of another library, in memory."""

from typing import Any


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Fails, rather than patch nothing, if the library no longer has it."""
    if not hasattr(owner, name):
        raise AttributeError(f"{owner!r} has no {name} to patch; install the versions in uv.lock")
    setattr(owner, name, value)
