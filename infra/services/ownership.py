"""Keeps two machines that share a home from running servers on one SQLite file."""

import os
import socket
import time
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.usage import try_lock

WAIT_SECONDS = 3  # for a server that is just ending


def claim(state: Path, variable: str) -> int:
    """Return a descriptor that owns the folder `state` until it is closed, or refuse and name the owner."""
    lock = state.with_name(f"{state.name}.owner")  # beside it, as a half-made state is removed
    lock.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + WAIT_SECONDS
    while not try_lock(descriptor):
        if time.monotonic() > deadline:
            os.close(descriptor)
            owner = lock.read_text(errors="replace") or "another machine"
            raise UserError(
                f"The embedded {state.name} server of this OMNIGRPO_HOME is running on {owner}, and its "
                f"database in {state} takes one server at a time. Work on {owner}, or run `omnigrpo down` "
                f"there and let its runs end. To work on both, set {variable} to a server that both reach."
            )
        time.sleep(0.1)
    os.ftruncate(descriptor, 0)
    os.write(descriptor, socket.gethostname().encode())
    os.fsync(descriptor)
    return descriptor
