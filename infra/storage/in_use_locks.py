"""Locks the stored folders and logs that are in use, so that retention skips them, and dates each use."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from omnigrpo.core.results.manifest import digest
from omnigrpo.infra.host.home import home, lock_file

# How many parts of a path below the home name one thing that is cleared as a whole.
DEPTHS = {"results": 3, "training": 2, "fetched": 2, "mirrors": 2, "logs": 2}

_held: dict[Path, int] = {}


def hold(path: Path) -> None:
    """Protect the stored item around `path` until `holding` or the process ends. Call it before reading."""
    if (item := _item_of(path)) is None or item in _held:
        return
    with contextlib.suppress(OSError):  # in a home that cannot be written, nothing can be cleared either
        descriptor = _held[item] = _open_lock(item)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


@contextlib.contextmanager
def holding() -> Iterator[None]:
    """Release, on exit, the holds that were taken inside the block."""
    before = set(_held)
    try:
        yield
    finally:
        for item in _held.keys() - before:
            descriptor = _held.pop(item)
            with contextlib.suppress(OSError):
                os.utime(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def unless_held(item: Path) -> Iterator[bool]:
    """Yield whether nobody holds `item`. If so, nobody can until the block ends."""
    descriptor = _open_lock(item)
    try:
        yield try_lock(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def last_used(item: Path) -> float:
    lock = _lock_of(item)
    return max(item.stat().st_mtime, lock.stat().st_mtime if lock.exists() else 0)


def _item_of(path: Path) -> Path | None:
    path = path.expanduser().absolute()
    for folder, depth in DEPTHS.items():
        root = (home() / folder).resolve()  # it may be a link to a larger disk
        if path.resolve().is_relative_to(root):
            parts = path.resolve().relative_to(root).parts[: depth - 1]
            return home().joinpath(folder, *parts) if len(parts) == depth - 1 else None
    return None


def _lock_of(item: Path) -> Path:
    return lock_file(f"use-{digest(str(item.relative_to(home())))}")


def _open_lock(item: Path) -> int:
    """Open an item's lock file. Its mtime is the item's last use, so a new one is dated 1970."""
    lock = _lock_of(item)
    with contextlib.suppress(FileExistsError):
        lock.touch(exist_ok=False)
        os.utime(lock, (0, 0))
    return os.open(lock, os.O_RDWR)
