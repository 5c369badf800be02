"""Runs calls that may hang or crash in other processes, many at a time, each under a hard time limit.

Signals work only on the main thread and cannot stop a long C call; killing a process always works.
A supervisor imports what the calls need and forks the workers that make them, so replacing a killed
one takes milliseconds. When its owner goes away, the supervisor ends them, and all that they started.
"""

import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from omnigrpo.core.rewards.worker_pool import (
    START_TIMEOUT_S,
    Call,
    Outcome,
    WorkerPool,
    adopt_orphans,
    kill_descendants,
    outcome_of,
)


class CallFailed(Exception):
    """The call timed out, raised or killed its process."""


class Sandbox:
    """The client of the supervisor process, which starts on first use and after `close`. Thread-safe."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._stop: Callable[[], object] = lambda: None
        self._prepared: dict[tuple[Any, ...], Any] = {}

    def prepare[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function once in the supervisor, outside the time limit, to warm up later calls."""
        with self._lock:
            if (key := (function, *arguments)) not in self._prepared:
                succeeded, value = self._request((function, arguments), START_TIMEOUT_S)
                if not succeeded:
                    raise CallFailed(value)
                self._prepared[key] = value
            return self._prepared[key]

    def map[T](
        self,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        most: int,
        setup: Call | None = None,
    ) -> list[T | CallFailed]:
        """Make the calls, at `most` at a time. Each new worker first runs `setup`, outside the time limit."""
        with self._lock:
            try:
                outcomes = self._request((function, arguments, self._timeout_s, most, setup), None)
            except CallFailed as failure:
                return [failure] * len(arguments)
        return [value if succeeded else CallFailed(value) for succeeded, value in outcomes]

    def close(self) -> None:
        self._stop()
        self._connection, self._prepared = None, {}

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

    def _request(self, request: tuple[Any, ...], seconds: float | None) -> Any:
        connection = self._connect()
        try:
            connection.send(request)
            if not connection.poll(seconds):
                raise TimeoutError
            return connection.recv()
        except BaseException as error:  # also an interrupt: its late reply would answer the next call
            self.close()
            if isinstance(error, TimeoutError):
                raise CallFailed(f"it did not load in {seconds} s") from error
            if isinstance(error, EOFError | OSError):
                raise CallFailed("the grading process died") from error
            raise


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    # In this order: closing first would start the supervisor's clean-up, and the signal would cut it short.
    process.terminate()
    process.wait()
    connection.close()


def _supervise(owner: Connection) -> None:
    pools: dict[tuple[Any, ...], WorkerPool] = {}

    def run(function: Any, arguments: Any, limit: float, most: int, setup: Call | None) -> list[Outcome]:
        if (function, setup) not in pools:
            pools[function, setup] = WorkerPool(owner, limit, most, setup)
        return pools[function, setup].map(function, arguments)

    try:
        while True:
            request = owner.recv()
            if len(request) == 2:
                owner.send(outcome_of(request))
                gc.freeze()  # or each worker's collections would copy the pages that it shares
            else:
                owner.send(run(*request))
    except (EOFError, OSError):
        pass
    finally:
        psutil.wait_procs(kill_descendants(psutil.Process()), timeout=1)


if __name__ == "__main__":
    adopt_orphans()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the owner
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    _supervise(Connection(int(sys.argv[1])))
