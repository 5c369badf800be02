"""Names, loads and calls users' own rewards: `package.module:function` or `path/to/file.py:function`.

Rewards are imported from a snapshot, so later edits to their files have no effect; `__file__` is unchanged.
Result keys and published files use portable names, which leave out the folder that a reward is in.
"""

import importlib
import logging
import math
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import BUILT_IN, RewardSettings
from omnigrpo.core.recipes.section import keyed_values
from omnigrpo.core.rewards.snapshot import OWN_PACKAGE, Module, Snapshot, is_local, take_snapshot

logger = logging.getLogger(__name__)

type Reward = Callable[[str, Example], float]

_loaded: dict[str, Reward] = {}
_FOLDERS = re.compile(r"^/(.*/)?(?=[^/]*\.py:[^/]+$)")


def custom_names(settings: RewardSettings) -> list[str]:
    used = [name for name, weight in settings.weights.items() if weight] + [settings.accuracy_reward]
    return [name for name in dict.fromkeys(used) if name not in BUILT_IN]


def reward_snapshot(settings: RewardSettings) -> Snapshot:
    return take_snapshot(custom_names(settings))


def reward_identity(settings: RewardSettings) -> dict[str, str]:
    """Return a hash of each custom reward's code, so that editing it is not mistaken for no change."""
    return {reward.name: reward.identity for reward in reward_snapshot(settings).rewards}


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
    """Return the `rewards` section with portable names, for result keys and model cards."""
    values = keyed_values(settings, "rewards")
    accuracy = settings.accuracy and portable_names(settings)[settings.accuracy]
    return values | {"weights": by_portable_name(settings, values["weights"]), "accuracy": accuracy}


def without_folders(value: Any) -> Any:
    """Cut each reward's path to its file's name, in inputs that the first release stored."""
    if isinstance(value, dict):
        return {without_folders(name): without_folders(item) for name, item in value.items()}
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def check_reward(name: str, snapshot: Snapshot | None = None) -> None:
    """Load a reward into this process: from the snapshot, or else from its files as they are now."""
    if name in _loaded:
        return
    place, _, function = name.rpartition(":")
    if snapshot:
        _import_from(snapshot)
    if not place.endswith(".py"):
        names = vars(importlib.import_module(place))
    else:
        names = vars(_run_file(snapshot.modules[place])) if snapshot else runpy.run_path(place)
    if not callable(names.get(function)):
        raise LookupError(f"{place} has no function {function!r}")
    _loaded[name] = names[function]


def call_reward(name: str, response: str, example: Example) -> float:
    check_reward(name)
    score = float(_loaded[name](response, example))
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score


def _import_from(snapshot: Snapshot) -> None:
    """Make this process import the snapshot's modules from the snapshot, and not from their files."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(snapshot))


def _run_file(module: Module) -> ModuleType:
    """Run a reward that is named by its file, as a module that no import can clash with."""
    spec = _spec(f"<reward {module.sha256[:8]}>", module, module.path)
    sys.modules[spec.name] = loaded = module_from_spec(spec)
    _Loader(spec.name, module).exec_module(loaded)
    return loaded


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, str(module.path))
        self._source = module.source or ""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def __init__(self, snapshot: Snapshot) -> None:
        kept = {name: it for name, it in snapshot.modules.items() if not name.endswith(".py")}
        self._modules = {name: module for name, module in kept.items() if module.source is not None}
        self._named = {reward.modules[0].name.partition(".")[0] for reward in snapshot.rewards}
        self._taken_at = snapshot.taken_at

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (top := name.partition(".")[0]) == OWN_PACKAGE:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        usual = next(filter(None, specs), None)
        file = Path(usual.origin) if usual and usual.origin and usual.has_location else None
        # A file that merely lies beside a reward must not hide an installed module of its name.
        if (module := self._modules.get(name)) and (
            usual is None or top in self._named or (file and file.resolve() == module.path.resolve())
        ):
            return _spec(name, module, file or module.path)
        if usual is None and any(other.startswith(f"{name}.") for other in self._modules):
            return ModuleSpec(name, None, is_package=True)  # a folder with no __init__.py
        if file and is_local(name, file):
            self._check_unlisted(file)
        return usual

    def _check_unlisted(self, file: Path) -> None:
        remedy = "Import it with an import statement, from beside the reward or from PYTHONPATH."
        if file.stat().st_mtime > self._taken_at:
            raise ImportError(f"{file} was changed after the run had started. {remedy}")
        logger.warning("A reward imports %s, whose edits will not make new results. %s", file, remedy)


def _spec(name: str, module: Module, file: Path) -> ModuleSpec:
    folders = [str(file.parent)] if module.is_package else None
    spec = spec_from_file_location(
        name, file, loader=_Loader(name, module), submodule_search_locations=folders
    )
    assert spec
    return spec
