"""Locates OMNIGRPO_HOME, the folder that holds all state, and the paths inside it."""

import os
from pathlib import Path


def home() -> Path:
    """Return OMNIGRPO_HOME, or ~/.omnigrpo. Every node of a cluster must see it at the same path."""
    return Path(os.environ.get("OMNIGRPO_HOME") or "~/.omnigrpo").expanduser().resolve()


def lock_file(name: str) -> Path:
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    return home() / "locks" / f"{name}.lock"


def in_this_home(path: Path) -> Path:
    """Return where a stored path of a result or a fetched model leads now, if the home has moved since."""
    tails = (path.parts[index:] for index, part in enumerate(path.parts) if part in ("results", "fetched"))
    return next((place for tail in tails if (place := home().joinpath(*tail)).exists()), path)
