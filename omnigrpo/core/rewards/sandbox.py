"""Runs calls that may hang or crash in another process, under a hard time limit.

Signals work only on the main thread and cannot stop a long C call; killing a process always works.
A supervisor imports what the calls need and forks the process that makes them, so replacing a killed
one takes milliseconds. When its owner goes away, the supervisor ends both, and all that they started.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

_START_TIMEOUT_S = 300
_KILL_ROUNDS = 20  # a process may start others until it is killed
_PR_SET_CHILD_SUBREAPER = 36
_LIBRARIES = (Path(os.__file__).parent, Path(__file__).parent)


class CallFailed(Exception):
    """The call timed out, raised or killed its process."""


class Sandbox:
    """The client of the supervisor process, which starts on first use and after `close`. Thread-safe."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._stop: Callable[[], object] = lambda: None
        self._prepared: set[tuple[Any, ...]] = set()

    def prepare(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a function once in the supervisor, outside the time limit, to warm up later calls."""
        with self._lock:
            self._connect()
            if (function, *arguments) not in self._prepared:
                self._request(function, arguments, None)
                self._prepared.add((function, *arguments))

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with self._lock:
            return self._request(function, arguments, self._timeout_s)

    def close(self) -> None:
        self._stop()
        self._connection, self._prepared = None, set()

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection, theirs = multiprocessing.Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(theirs.fileno())],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # a reward's prints must not reach a command's JSON
                )
            self._stop = weakref.finalize(self, _stop, process, self._connection)
        return self._connection

    def _request(self, function: Callable[..., Any], arguments: tuple[Any, ...], limit: float | None) -> Any:
        connection = self._connect()
        try:
            connection.send((function, arguments, limit))
            if not connection.poll((limit or 0) + _START_TIMEOUT_S):
                raise TimeoutError
            succeeded, value = connection.recv()
        except BaseException as error:  # also an interrupt: its late reply would answer the next call
            self.close()
            if isinstance(error, EOFError | OSError):
                raise CallFailed("the grading process died") from error
            raise
        if not succeeded:
            raise CallFailed(value)
        return value


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    # In this order: closing first would start the supervisor's clean-up, and the signal would cut it short.
    process.terminate()
    process.wait()
    connection.close()


class _Caller:
    """The forked process that makes the calls."""

    def __init__(self, owner: Connection) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._older = psutil.Process().children(recursive=True)  # started when a reward was imported
        if os.fork() == 0:
            try:
                owner.close()
                self._connection.close()
                while True:
                    theirs.send(_outcome(*theirs.recv()))
            finally:
                os._exit(0)
        theirs.close()

    def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], limit: float
    ) -> tuple[bool, Any]:
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(limit):
                raise CallFailed(f"timed out after {limit:g} s")
            return self._connection.recv()
        except (EOFError, OSError) as error:
            raise CallFailed("crashed its process") from error

    def kill(self) -> None:
        _kill_descendants(spared=self._older)
        self._connection.close()


def _kill_descendants(spared: Collection[psutil.Process] = ()) -> None:
    for _ in range(_KILL_ROUNDS):
        if not (found := [it for it in psutil.Process().children(recursive=True) if it not in spared]):
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(found, timeout=1)


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return True, function(*arguments)
    except Exception as error:
        return False, f"{type(error).__name__}: {error}{_place_of(error)}"


def _place_of(error: Exception) -> str:
    """Return the innermost line outside any library, or else the outermost line outside this package."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(Path(it.filename), it.lineno) for it in frames if not it.filename.startswith("<")]
    called = [it for it in places if not any(map(it[0].is_relative_to, _LIBRARIES))]
    own = [it for it in called if "site-packages" not in it[0].parts]
    return "".join(f" ({file.name}, line {line})" for file, line in own[-1:] or called[:1])


def _supervise(owner: Connection) -> None:
    caller: _Caller | None = None
    try:
        while True:
            function, arguments, limit = owner.recv()
            if limit is None:
                outcome, stale = _outcome(function, arguments), True
            else:
                caller = caller or _Caller(owner)
                try:
                    outcome, stale = caller.call(function, arguments, limit), False
                except CallFailed as failure:
                    outcome, stale = (False, str(failure)), True
            if stale and caller:
                caller.kill()
                caller = None
            owner.send(outcome)
    except (EOFError, OSError):
        pass
    finally:
        _kill_descendants()


if __name__ == "__main__":
    # Orphans become our children, so even those that a reward has detached can be found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the owner
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    _supervise(Connection(int(sys.argv[1])))
