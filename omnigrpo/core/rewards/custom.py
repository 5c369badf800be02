"""Names, loads and calls users' own rewards: `package.module:function` or `path/to/file.py:function`.

Rewards are imported from a snapshot, so later edits to their files have no effect; `__file__` is unchanged.
Result keys and published files use portable names, which leave out the folder that a reward is in.
"""

import asyncio
import functools
import importlib
import inspect
import logging
import math
import re
import runpy
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path, PurePath
from statistics import fmean
from types import CodeType, ModuleType
from typing import Any

from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import BUILT_IN, RewardSettings
from omnigrpo.core.recipes.section import keyed_values
from omnigrpo.core.rewards.snapshot import OWN_PACKAGE, Module, Snapshot, is_local, take_snapshot

logger = logging.getLogger(__name__)

_loaded: dict[str, Any] = {}  # functions of (response, example), or classes whose instances are
_TOTALS = ("score", "overall", "reward", "total")  # verl's and EasyR1's names come first
_FOLDERS = re.compile(r"^/(.*/)?(?=[^/]*\.py:[^/]+$)")


def custom_names(settings: RewardSettings, also: str | None = None) -> list[str]:
    return [name for name in settings.used(also) if name not in BUILT_IN]


def reward_snapshot(settings: RewardSettings, also: str | None = None) -> Snapshot:
    return take_snapshot(custom_names(settings, also))


def portable_names(settings: RewardSettings) -> dict[str, str]:
    """Map each reward to its name without folders. Those that would then clash are numbered, in order."""
    names, counts = {}, Counter[str]()
    for name in settings.listed:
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


def check_reward(name: str, snapshot: Snapshot | None = None) -> bool:
    """Load a reward into this process, from the snapshot or else its files. Return whether it is a class."""
    place, _, function = name.rpartition(":")
    if snapshot:
        _import_from(snapshot)
    if not place.endswith(".py"):
        names = vars(importlib.import_module(place))
    else:
        names = vars(_run_file(snapshot.modules[place])) if snapshot else runpy.run_path(place)
    if not callable(names.get(function)):
        raise LookupError(f"{place} has no function {function!r}")
    if inspect.isfunction(names[function]):
        inspect.signature(names[function], follow_wrapped=False).bind("response", "example")
    _loaded[name] = names[function]
    return inspect.isclass(names[function])


def start_reward(name: str) -> None:
    """Make a loaded reward ready in a worker. Unlike an import, a constructor may start CUDA and threads."""
    if inspect.isclass(_loaded[name]):
        _loaded[name] = _loaded[name]()


def call_reward(name: str, response: str, example: Example) -> tuple[float, dict[str, float]]:
    """Return a reward's score and its named parts. If no part is named as the total, that is their mean."""
    result = _loaded[name](response, example)
    if inspect.isawaitable(result):
        result = _event_loop().run_until_complete(result)
    if not isinstance(result, Mapping):
        return _finite(result, "it"), {}
    # verl's rewards also return text, such as the answer that they found.
    numbers = {
        str(part): it for part, it in result.items() if hasattr(it, "__float__") and not isinstance(it, str)
    }
    parts = {part: _finite(value, f"its part {part}") for part, value in numbers.items()}
    total = next((part for part in _TOTALS if part in result), None)
    if not parts or (total and total not in parts):
        raise TypeError(f"it returned no number as its score: {str(result)[:100]}")
    return parts.pop(total) if total else fmean(parts.values()), parts


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the worker's one loop, so that a reward can keep its client between calls."""
    return asyncio.new_event_loop()


def _finite(value: Any, what: str) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{what} returned {number}")
    return number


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
