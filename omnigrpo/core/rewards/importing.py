"""Imports rewards from a snapshot, whatever has become of their files. `__file__` stays as it was."""

import logging
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from omnigrpo.core.rewards.snapshot import OWN_PACKAGE, Module, Snapshot, is_local

logger = logging.getLogger(__name__)


def import_from(snapshot: Snapshot) -> None:
    """From now on, this process imports the snapshot's modules from the snapshot."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(snapshot))


def run_file(module: Module) -> ModuleType:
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
