"""Where state lives."""

import os
from pathlib import Path


def home() -> Path:
    """OMNIGRPO_HOME, or ~/.omnigrpo. Every node of a cluster must see it at the same path."""
    return Path(os.environ.get("OMNIGRPO_HOME") or "~/.omnigrpo").expanduser().resolve()


def lock_file(name: str) -> Path:
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    return home() / "locks" / f"{name}.lock"
