"""Rewards' names for keys and published files, which must not hold the folder that a reward lies in."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from omnigrpo.core.recipes.keyed import keyed_values
from omnigrpo.core.recipes.rewards import RewardSettings

_FOLDERS = re.compile(r"^/(.*/)?(?=[^/]*\.py:[^/]+$)")


def portable_names(settings: RewardSettings) -> dict[str, str]:
    """Map each reward to its name without folders. Those that would then clash are numbered, in order."""
    names, counts = {}, Counter[str]()
    for name in dict.fromkeys([*settings.weights, settings.accuracy_reward]):
        place, _, function = name.rpartition(":")
        short = f"{PurePath(place).name}:{function}" if place.endswith(".py") else name
        counts[short] += 1
        names[name] = short if counts[short] == 1 else f"{short} ({counts[short]})"
    return names


def by_portable_name[T](settings: RewardSettings, values: Mapping[str, T]) -> dict[str, T]:
    names = portable_names(settings)
    return {names[name]: value for name, value in values.items()}


def portable_settings(settings: RewardSettings) -> dict[str, Any]:
    """Return the section as it goes into keys and cards."""
    values = keyed_values(settings, "rewards")
    accuracy = settings.accuracy and portable_names(settings)[settings.accuracy]
    return values | {"weights": by_portable_name(settings, values["weights"]), "accuracy": accuracy}


def without_folders(value: Any) -> Any:
    """Cut each reward's path to its file's name, in inputs that the first release stored."""
    if isinstance(value, dict):
        return {without_folders(name): without_folders(item) for name, item in value.items()}
    return _FOLDERS.sub("", value) if isinstance(value, str) else value
