"""Starts and ends child processes, and follows their logs."""

import codecs
import contextlib
import ctypes
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

PR_SET_PDEATHSIG = 1
GIVE_UP_SECONDS = 30  # a process that is stuck in a driver outlasts even SIGKILL


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a child in its own session. It gets SIGTERM when this thread ends, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
        **options,
    )


def end_child(child: subprocess.Popen[bytes], grace: float = 10) -> int:
    child.terminate()
    try:
        return child.wait(grace)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def end_descendants(grace: float = 0) -> None:
    """End all descendants, including new ones, with `grace` seconds between SIGTERM and SIGKILL."""
    ending = signal.SIGTERM if grace else signal.SIGKILL
    deadline = time.monotonic() + grace + GIVE_UP_SECONDS
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        signal_and_wait(processes, ending, timeout=grace if ending == signal.SIGTERM else 1)
        ending = signal.SIGKILL


def signal_and_wait(processes: list[psutil.Process], ending: signal.Signals, timeout: float | None) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(ending)
    psutil.wait_procs(processes, timeout=timeout)


def exists_on_nfs(file: Path) -> bool:
    """Return whether a file exists, by listing its folder: that clears NFS's cache of missing names."""
    try:
        return file in file.parent.iterdir()
    except FileNotFoundError:
        return False


class LogTail:
    """Reads a job's log as it grows, and inserts the runtime's own remarks between its lines."""

    def __init__(self, file: Path):
        self.file = file
        self.bytes_read = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._remarks: list[str] = []
        self._last_remark = ""

    def remark(self, line: str) -> None:
        if line != self._last_remark:
            self._remarks.append(f"{line}\n")
        self._last_remark = line

    def read(self) -> str:
        fresh = b""
        if exists_on_nfs(self.file):
            with self.file.open("rb") as file:
                file.seek(self.bytes_read)
                fresh = file.read()
        self.bytes_read += len(fresh)
        remarks, self._remarks = self._remarks, []
        return self._decoder.decode(fresh) + "".join(remarks)
