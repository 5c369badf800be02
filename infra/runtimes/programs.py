"""Child programs that do not outlive us, and logs that are still being written."""

import codecs
import ctypes
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Signals for our process group spare it, and it gets SIGTERM when this thread ends, even by a kill."""
    prctl = ctypes.CDLL(None).prctl
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
        **options,
    )


def end_child(child: subprocess.Popen[bytes], patience: float = 10) -> int:
    child.terminate()
    try:
        return child.wait(patience)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def is_there(file: Path) -> bool:
    """For a file that another machine makes. NFS remembers that a name was missing, until a listing."""
    try:
        return file in file.parent.iterdir()
    except FileNotFoundError:
        return False


class GrowingLog:
    """A job's log file, with our own remarks between its lines."""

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
        if is_there(self.file):
            with self.file.open("rb") as file:
                file.seek(self.bytes_read)
                fresh = file.read()
        self.bytes_read += len(fresh)
        remarks, self._remarks = self._remarks, []
        return self._decoder.decode(fresh) + "".join(remarks)
