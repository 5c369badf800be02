"""Runs a server while anyone holds its lease, then ends every process that the server started.

A lease is a shared `flock`, which the kernel drops however its process dies. So nothing is left
behind even after `kill -9`.
"""

import argparse
import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import psutil

from omnigrpo.infra.host.processes import end_descendants

PR_SET_CHILD_SUBREAPER = 36
LOG_BYTES = 5 * 2**20
LOG_CHECK_SECONDS = 2


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lease", type=Path, required=True)
    parser.add_argument("--grace", type=float, required=True, help="seconds between SIGTERM and SIGKILL")
    parser.add_argument("--log", type=Path, required=True, help="the file that standard output appends to")
    parser.add_argument("--scratch", type=Path, help="a folder to remove at the end")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    # Orphans become our children, so even those that leave the session can be found.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    # A script's `omnigrpo up &` ignores SIGINT, and would pass that on to every server.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    lease = os.open(arguments.lease, os.O_RDWR)
    server = subprocess.Popen(arguments.command)
    threading.Thread(target=_await_last_user, args=(lease, over), daemon=True).start()
    threading.Thread(target=_reap_until_exit, args=(server.pid, over), daemon=True).start()
    while not over.wait(LOG_CHECK_SECONDS):
        _rotate(arguments.log)
    _stop_server(server.pid, arguments.grace)
    end_descendants(arguments.grace)
    if arguments.scratch:
        shutil.rmtree(arguments.scratch, ignore_errors=True)


def _rotate(log: Path) -> None:
    """Move the end of a full log to `NAME.1`. The file is emptied in place, as the server keeps it open."""
    with contextlib.suppress(OSError), log.open("r+b") as file:
        if file.seek(0, os.SEEK_END) > LOG_BYTES:
            file.seek(-LOG_BYTES, os.SEEK_END)
            end = file.read(LOG_BYTES)
            file.truncate(0)
            log.with_name(f"{log.name}.1").write_bytes(end)


def _await_last_user(lease: int, over: threading.Event) -> None:
    # Held until we exit: a new user waits for that, then starts a server of its own.
    fcntl.flock(lease, fcntl.LOCK_EX)
    over.set()


def _reap_until_exit(server_pid: int, over: threading.Event) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.wait())[0] != server_pid:
            pass
        # A server that a signal kills may say nothing itself.
        print(f"The server ended with code {os.waitstatus_to_exitcode(ended[1])}.", flush=True)
    over.set()


def _stop_server(server_pid: int, grace: float) -> None:
    """Send SIGTERM to the server alone first, so that it can end its own children in good order."""
    for server in psutil.Process().children():
        if server.pid == server_pid and grace:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                server.terminate()
                server.wait(grace)


if __name__ == "__main__":
    main()
