"""Detects a full disk, which libraries report in their own words or not at all."""

import errno
import os
import tempfile
from pathlib import Path

PROBE_BYTES = 1 << 20


def lack_of_space(*folders: Path | None) -> str | None:
    """Return a message if one of the folders is full. It really writes, as only that finds a quota."""
    for folder in filter(None, folders):
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(os.urandom(PROBE_BYTES))  # zeros take no room where files are compressed
                probe.flush()
                os.fsync(probe.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return f"{error.strerror} in {folder}. Make room, as with `omnigrpo clean`, and run again."
    return None
