"""Runs git commands, tolerating a machine that has no git or no repository."""

import subprocess
from pathlib import Path


def git(folder: Path, *arguments: str) -> str | None:
    """Run git in `folder` and return its output, or None if it failed."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
