"""Users' own rewards, named as `package.module:function` or `path/to/file.py:function`."""

import functools
import hashlib
import importlib
import importlib.util
import math
import runpy
from collections.abc import Callable
from pathlib import Path

from omnigrpo.core.data.example import Example
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.rewards import BUILT_IN, RewardSettings

type Reward = Callable[[str, Example], float]


def custom_names(settings: RewardSettings) -> list[str]:
    used = [name for name, weight in settings.weights.items() if weight] + [settings.accuracy_reward]
    return [name for name in dict.fromkeys(used) if name not in BUILT_IN]


def reward_identity(settings: RewardSettings) -> dict[str, str]:
    """A hash of the file behind each custom reward, so that editing one is not mistaken for no change."""
    return {
        name: hashlib.sha256(_source_file(name).read_bytes()).hexdigest() for name in custom_names(settings)
    }


def check_reward(name: str) -> None:
    _load(name)


def call_reward(name: str, response: str, example: Example) -> float:
    score = float(_load(name)(response, example))
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score


@functools.cache
def _load(name: str) -> Reward:
    place, _, function = name.rpartition(":")
    names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if not callable(names.get(function)):
        raise LookupError(f"{place} has no function {function!r}")
    return names[function]


def _source_file(name: str) -> Path:
    place = name.rpartition(":")[0]
    try:
        spec = None if place.endswith(".py") else importlib.util.find_spec(place)
    except (ImportError, ValueError):
        spec = None
    path = Path(spec.origin if spec and spec.origin else place)
    if not path.is_file():
        raise UserError(
            f"Cannot find {place!r} for the reward {name}. Install its package, put it on PYTHONPATH, "
            "or name its file, as in rewards/mine.py:function."
        )
    return path
