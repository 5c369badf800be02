"""Follows a job's containers. The head runs the job's program, and all are removed when it ends."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Sequence

from docker.errors import APIError, DockerException, NotFound
from docker.models.containers import Container

from omnigrpo.infra.jobs.runtime import UNFINISHED, Status, with_retries

TERMINATED = 128 + signal.SIGTERM  # as `docker stop` leaves it
ENDINGS: dict[int, Status] = {0: "succeeded", TERMINATED: "stopped"}
WORKER_LINES = 20


class ContainerJob:
    def __init__(self, id: str, nodes: Sequence[Container]):
        self.id = id
        self._nodes = nodes
        self._head, *self._workers = nodes
        self._status: Status = "running"
        self._unread = bytearray()
        self._bytes_streamed = 0
        self._lock = threading.Lock()
        self._stream = threading.Thread(target=self._follow_log, daemon=True)
        self._stream.start()

    def status(self) -> Status:
        if self._status in UNFINISHED:
            # Workers first: they also end when their head has.
            lost = [worker for worker in self._workers if _exit_code(worker) not in (None, 0)]
            if (code := _exit_code(self._head)) is not None:
                self._end(ENDINGS.get(code, "failed"), lost)
            elif lost:
                self._end("failed", lost)
        return self._status

    def read_log(self) -> str:
        with self._lock:
            # Whole lines, so that no character is cut in two.
            end = self._unread.rfind(b"\n") + 1 if self._status in UNFINISHED else len(self._unread)
            text = self._unread[:end].decode(errors="replace")
            del self._unread[:end]
        return text

    def cancel(self) -> None:
        if self._status in UNFINISHED:
            remove(self._nodes)
            if _exit_code(self._head) is not None:
                self._status = "stopped"

    def _follow_log(self) -> None:
        with contextlib.suppress(Exception):  # the rest is read at the end
            for chunk in self._head.logs(stream=True, follow=True):
                with self._lock:
                    if self._status not in UNFINISHED:
                        return
                    self._unread += chunk
                    self._bytes_streamed += len(chunk)

    def _end(self, status: Status, lost: Sequence[Container]) -> None:
        self._stream.join(timeout=2)
        log, endings = _log(self._head), b""
        if status == "failed":
            endings = b"".join(_ending(node) + _log(node, WORKER_LINES) for node in lost)
            endings += _ending(self._head) if _exit_code(self._head) else b""
        with self._lock:
            self._status = status
            self._unread += log[self._bytes_streamed :] + endings
        remove(self._nodes)


def remove(containers: Iterable[Container]) -> None:
    """Remove containers, skipping those whose engine is down. The next run removes those."""
    for container in containers:
        with contextlib.suppress(DockerException, OSError):
            with contextlib.suppress(APIError):  # it has ended already
                container.kill()
            container.remove(force=True)


@with_retries
def _exit_code(container: Container) -> int | None:
    try:
        container.reload()
    except NotFound:
        return TERMINATED  # somebody removed it
    if container.status == "removing":
        return TERMINATED
    return container.attrs["State"]["ExitCode"] if container.status in ("exited", "dead", "stopped") else None


def _log(container: Container, lines: int | str = "all") -> bytes:
    with contextlib.suppress(DockerException, OSError):
        return container.logs(tail=lines)
    return b""


def _ending(container: Container) -> bytes:
    cause = ", out of memory" if container.attrs["State"].get("OOMKilled") else ""
    return f"The container {container.name} ended with code {_exit_code(container)}{cause}.\n".encode()
