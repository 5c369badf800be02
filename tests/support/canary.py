"""Looking for a secret where it must not be."""

import contextlib
from pathlib import Path


def files_holding(secret, folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file for file in files if secret.encode() in file.read_bytes()]


def commands_holding(secret, processes):
    commands = []
    for process in processes:
        with contextlib.suppress(OSError):
            commands.append(Path(f"/proc/{process.pid}/cmdline").read_text(errors="replace"))
    assert commands
    return [command for command in commands if secret in command]
