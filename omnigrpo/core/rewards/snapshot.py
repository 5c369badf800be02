"""Takes a snapshot of the source of users' rewards, and of the local modules that they import."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import sysconfig
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.errors import UserError

OWN_PACKAGE = "omnigrpo"


@dataclass(frozen=True)
class Module:
    name: str  # as it is imported; for a reward that is named by its file, that path
    path: Path
    sha256: str
    source: str | None  # None for a compiled module

    @property
    def file_name(self) -> str:
        """The module's path, relative to the folder that it is imported from."""
        depth = 0 if self.name.endswith(".py") else self.name.count(".") + self.is_package
        return Path(*self.path.parts[-1 - depth :]).as_posix()

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py" and not self.name.endswith(".py")


@dataclass(frozen=True)
class RewardCode:
    name: str
    modules: tuple[Module, ...]  # the first holds the function

    @property
    def identity(self) -> str:
        """A hash of the code, independent of its folder. With no local imports, the file's SHA-256."""
        own, *imported = self.modules
        lines = [own.sha256, *sorted(f"{module.name} {module.sha256}" for module in imported)]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest() if imported else own.sha256


@dataclass(frozen=True)
class Snapshot:
    rewards: tuple[RewardCode, ...]
    taken_at: float

    @property
    def modules(self) -> dict[str, Module]:
        return {module.name: module for reward in self.rewards for module in reward.modules}

    def sources(self) -> dict[str, str]:
        """Return each file's text under a relative name. Files of one name are told apart by their hashes."""
        modules = {module.path: module for module in self.modules.values() if module.source is not None}
        names = [module.file_name for module in modules.values()]
        return {
            name if names.count(name) == 1 else f"{module.sha256[:8]}/{name}": module.source or ""
            for name, module in zip(names, modules.values(), strict=True)
        }


def take_snapshot(names: Iterable[str]) -> Snapshot:
    """Read the named rewards' code. Nothing is imported or run."""
    taken_at = time.time()
    snapshot = Snapshot(tuple(RewardCode(name, _modules_of(name)) for name in names), taken_at)
    kept = snapshot.modules
    for module in (module for reward in snapshot.rewards for module in reward.modules):
        if module.sha256 != kept[module.name].sha256:
            raise UserError(
                f"The rewards import two modules named {module.name}: {module.path} and "
                f"{kept[module.name].path}. Python loads only one of a name, so rename the other."
            )
    return snapshot


def is_local(name: str, path: Path) -> bool:
    """Return whether a module is the user's own: not Python's, ours or part of an installed package."""
    if name.partition(".")[0] == OWN_PACKAGE or path.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    depth = name.count(".") + (path.name == "__init__.py")
    return depth < len(path.parents) and not _holds_installed_packages(path.parents[depth])


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _modules_of(reward: str) -> tuple[Module, ...]:
    """Return the reward's module, then all that its import statements reach in its package or nearby."""
    place = reward.rpartition(":")[0]
    is_file = place.endswith(".py")
    path = Path(place) if is_file else _find(place, None)
    if path is None or not path.is_file():
        raise UserError(
            f"Cannot find {place!r} for the reward {reward}. Install its package, put it on PYTHONPATH, "
            "or name its file, as in rewards/mine.py:function."
        )
    beside, package = (path.parent, None) if is_file else (None, place.partition(".")[0])
    found = {place: _read(place, path)}
    if package == OWN_PACKAGE:
        return (found[place],)
    waiting, seen = [*_imports(found[place]), *([] if is_file else _with_parents(place))], {place}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (file := _find(name, beside)) and (name.partition(".")[0] == package or is_local(name, file)):
            found[name] = _read(name, file)
            waiting += _imports(found[name])
    return tuple(found.values())


def _read(name: str, path: Path) -> Module:
    content, source = path.read_bytes(), None
    if path.suffix == ".py":
        try:
            source = importlib.util.decode_source(content)
        except (SyntaxError, UnicodeError) as error:
            raise UserError(f"{path} is not Python source ({error}). Save it as UTF-8.") from None
    return Module(name, path.absolute(), hashlib.sha256(content).hexdigest(), source)


def _imports(module: Module) -> Iterator[str]:
    """Yield every name that may be a module, from the import statements at any depth."""
    try:
        tree = ast.parse(module.source or "")
    except (SyntaxError, RecursionError):  # reported, with its line, when the reward is loaded
        return
    package = module.name if module.is_package else module.name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (name for alias in node.names for name in _with_parents(alias.name))
        elif isinstance(node, ast.ImportFrom) and not (node.level and module.name.endswith(".py")):
            with contextlib.suppress(ImportError):  # a relative import that leaves its package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (name for alias in node.names for name in _with_parents(f"{base}.{alias.name}"))


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _find(name: str, beside: Path | None) -> Path | None:
    """Return a module's file, from `beside` or the import path. Its packages are not imported."""
    top, *below = name.split(".")
    if beside and (file := _file_at(beside.joinpath(top, *below))):
        return file
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None or not below:
        return Path(spec.origin) if spec and spec.origin and spec.has_location else None
    files = (_file_at(Path(folder, *below)) for folder in spec.submodule_search_locations or ())
    return next(filter(None, files), None)


def _file_at(stem: Path) -> Path | None:
    files = [
        stem / "__init__.py",
        *(Path(f"{stem}{suffix}") for suffix in importlib.machinery.all_suffixes()),
    ]
    return next((file for file in files if file.is_file()), None)
