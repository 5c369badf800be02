"""Users' own rewards, named as `package.module:function` or `path/to/file.py:function`."""

import importlib
import math
import runpy
from collections.abc import Callable

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import BUILT_IN, RewardSettings
from omnigrpo.core.rewards.importing import import_from, run_file
from omnigrpo.core.rewards.snapshot import Snapshot, take_snapshot

type Reward = Callable[[str, Example], float]

_loaded: dict[str, Reward] = {}


def custom_names(settings: RewardSettings) -> list[str]:
    used = [name for name, weight in settings.weights.items() if weight] + [settings.accuracy_reward]
    return [name for name in dict.fromkeys(used) if name not in BUILT_IN]


def reward_snapshot(settings: RewardSettings) -> Snapshot:
    return take_snapshot(custom_names(settings))


def reward_identity(settings: RewardSettings) -> dict[str, str]:
    """Return a hash of each custom reward's code, so that editing it is not mistaken for no change."""
    return {reward.name: reward.identity for reward in reward_snapshot(settings).rewards}


def check_reward(name: str, snapshot: Snapshot | None = None) -> None:
    """Load a reward into this process: from the snapshot, or else from its files as they are now."""
    if name in _loaded:
        return
    place, _, function = name.rpartition(":")
    if snapshot:
        import_from(snapshot)
    if not place.endswith(".py"):
        names = vars(importlib.import_module(place))
    else:
        names = vars(run_file(snapshot.modules[place])) if snapshot else runpy.run_path(place)
    if not callable(names.get(function)):
        raise LookupError(f"{place} has no function {function!r}")
    _loaded[name] = names[function]


def call_reward(name: str, response: str, example: Example) -> float:
    check_reward(name)
    score = float(_loaded[name](response, example))
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score
