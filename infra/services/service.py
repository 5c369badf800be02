"""Shares one loopback server between the processes that hold its lease (see `supervisor`)."""

import contextlib
import fcntl
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from filelock import FileLock

from omnigrpo.infra.host.environment import NO_TELEMETRY
from omnigrpo.infra.storage.in_use_locks import try_lock

HOST = "127.0.0.1"
START_SECONDS = 300
# -P keeps a user's own `mlflow/` or `ray.py` off the servers' import path.
PYTHON = (sys.executable, "-P")


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    grace_seconds: float = 5
    scratch: Path | None = None  # removed when the server ends
    cwd: Path | None = None  # uvicorn imports from it, whatever -P says
    locks: Sequence[int] = ()  # locked descriptors, which the supervisor holds until the server ends


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, preferred))
        except OSError:
            probe.bind((HOST, 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class KnownProcess:
    """A process recorded in a file. Its start time tells it from a later one with the same id."""

    file: Path

    def note(self, pid: int, **details: int) -> None:
        self.file.write_text(json.dumps({"pid": pid, "started": _start_ticks(pid), **details}))

    def find(self) -> psutil.Process | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, psutil.NoSuchProcess):
            noted = json.loads(self.file.read_text())
            process = psutil.Process(noted["pid"])
            if _start_ticks(process.pid) == noted["started"] and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def detail(self, name: str) -> int:
        return json.loads(self.file.read_text())[name]

    def wait(self) -> None:
        while self.find():
            time.sleep(0.05)


def _start_ticks(pid: int) -> str:
    # Counted from boot; psutil's create_time moves when the clock is set.
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]


class Service:
    """A lease on the server that runs from `folder`. If there is none, it starts in the background."""

    def __init__(self, name: str, folder: Path, launch: Callable[[int], Launch], preferred_port: int = 0):
        folder.mkdir(parents=True, exist_ok=True)
        self.name, self.folder = name, folder
        self.log_file = folder / "server.log"
        self._supervisor = supervisor_of(folder)
        self._lease_file = folder / "lease"
        self.lease = os.open(self._lease_file, os.O_RDWR | os.O_CREAT)
        fcntl.flock(self.lease, fcntl.LOCK_SH)
        with FileLock(folder / "start.lock"):
            if not self._supervisor.find():
                port = free_port(preferred_port)
                try:
                    self._supervisor.note(self._start(launch(port)), port=port)
                except BaseException:
                    os.close(self.lease)
                    raise
            self.port = self._supervisor.detail("port")
            # Kept open, as a supervisor removes its scratch folder when the server dies.
            self._log = self.log_file.open(errors="replace")
        self.url = f"http://{HOST}:{self.port}"

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if not self._supervisor.find() or time.monotonic() > deadline:
                log = self.log_file if self.log_file.exists() else "its log"
                tail = "".join(self._log.readlines()[-20:]).rstrip()
                raise OSError(f"{self.name} did not start. The end of {log}:\n{tail}")
            time.sleep(0.2)

    def close(self) -> None:
        """Release the lease, without waiting for the server to end."""
        self._log.close()
        os.close(self.lease)

    def answers(self, path: str) -> bool:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", path)
                return connection.getresponse().status == http.client.OK
            except (OSError, http.client.HTTPException):
                return False

    def keep_alive(self) -> None:
        """Keep the server running until `stop_service`, by passing the lease to a process that sleeps."""
        if not keepalive_of(self.folder).find():
            sleeper = subprocess.Popen(
                ["sleep", "infinity"],
                pass_fds=[self.lease],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            keepalive_of(self.folder).note(sleeper.pid)

    def _start(self, launch: Launch) -> int:
        supervisor = [*PYTHON, "-m", "omnigrpo.infra.services.supervisor", f"--lease={self._lease_file}"]
        supervisor += [
            f"--grace={launch.grace_seconds}",
            f"--log={self.log_file}",
            *([f"--scratch={launch.scratch}"] if launch.scratch else []),
        ]
        with self.log_file.open("a") as log, contextlib.ExitStack() as handed_over:
            for descriptor in launch.locks:
                handed_over.callback(os.close, descriptor)
            log.truncate(0)
            # Its own session shields the server from Ctrl-C, so the run can still record how it ended.
            return subprocess.Popen(
                [*supervisor, "--", *launch.command],
                env={**os.environ, **NO_TELEMETRY, **launch.environment},
                cwd=launch.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=launch.locks,
                start_new_session=True,
            ).pid


def release(*services: Service) -> None:
    """Release the leases. A server's last user returns only when the server's processes are gone."""
    for service in services:
        service.close()
    for service in services:
        wait_if_unused(service.folder)


def stop_service(folder: Path) -> str:
    """Undo `Service.keep_alive`, and return the server's state in words."""
    if keepalive := keepalive_of(folder).find():
        keepalive.terminate()
        keepalive_of(folder).wait()
    if not wait_if_unused(folder):
        return "in use by a run, and stops with it"
    return "stopped" if keepalive else "not running"


def keepalive_of(folder: Path) -> KnownProcess:
    return KnownProcess(folder / "holder.json")


def supervisor_of(folder: Path) -> KnownProcess:
    return KnownProcess(folder / "keeper.json")


def wait_if_unused(folder: Path) -> bool:
    """Wait for the server to end, unless somebody holds its lease. Return whether it has ended."""
    while supervisor := supervisor_of(folder).find():
        if _has_users(folder / "lease"):
            return False
        with contextlib.suppress(psutil.TimeoutExpired):
            supervisor.wait(timeout=0.5)
    return True


def _has_users(lease_file: Path) -> bool:
    """Return whether the lease is held shared, as by users. A stopping supervisor holds it exclusively."""
    with contextlib.suppress(FileNotFoundError), lease_file.open("r+") as lease:
        return not try_lock(lease.fileno()) and try_lock(lease.fileno(), fcntl.LOCK_SH)
    return False
