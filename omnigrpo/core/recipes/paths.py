"""Making a recipe's local paths absolute, because jobs run in another directory."""

import os
from pathlib import Path
from typing import Any


def anchor_paths(value: Any, base: Path, key: str = "") -> Any:
    """`value` is what the recipe has at the dotted `key`; by default, all of it."""
    if isinstance(value, dict):
        return {
            _anchor_name(name, base, key): anchor_paths(item, base, f"{key}.{name}".removeprefix("."))
            for name, item in value.items()
        }
    if not isinstance(value, str) or not value or "://" in value:
        return value
    if key == "publish.uri":
        return str((base / Path(value).expanduser()).resolve())
    if key == "rewards.accuracy":
        return _anchor_reward(value, base)
    if key in ("model.source", "model.hf_config", "data.source") or key.startswith("data.held_out."):
        return _anchor_input(value, base)
    return value


def _anchor_name(name: Any, base: Path, section: str) -> Any:
    if section == "data.mix":
        return _anchor_input(str(name), base)
    return _anchor_reward(str(name), base) if section == "rewards.weights" else name


def _anchor_input(source: str, base: Path) -> str:
    """What does not exist here may be a hub id, so it is left alone."""
    path = base / os.path.expanduser(source)  # noqa: PTH111 (Path's raises on an unknown user)
    return str(path.resolve()) if os.path.exists(path) else source  # noqa: PTH110 (and on a long name)


def _anchor_reward(name: str, base: Path) -> str:
    file, _, function = name.rpartition(":")
    return f"{_anchor_input(file, base)}:{function}" if file.endswith(".py") else name
