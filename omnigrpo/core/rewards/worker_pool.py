"""The sandbox's forked workers. Their number follows what the calls can bear, so crowding times none out."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import resource
import select
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

type Call = tuple[Callable[..., Any], tuple[Any, ...]]
type Outcome = tuple[bool, Any]  # whether the call succeeded, and its value or the cause

START_TIMEOUT_S = 900
_HANGS_TO_GIVE_UP = 16  # while no call of the batch has ended
_KILL_ROUNDS = 20  # a process may start others until it is killed
_PR_SET_CHILD_SUBREAPER = 36
_LIBRARIES = (Path(os.__file__).parent, Path(__file__).parents[1])


class _Worker:
    def __init__(self, inherited: Collection[Connection], setup: Call | None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                for connection in (*inherited, self.connection):
                    connection.close()
                _serve(theirs, setup)
            finally:
                os._exit(0)
        theirs.close()
        self.process = psutil.Process(pid)
        self.call: int | None = None  # the index of its call; None while it loads or is idle
        self.deadline = time.monotonic() + START_TIMEOUT_S

    def kill(self) -> None:
        killed = kill_descendants(self.process)
        _kill(self.process)
        psutil.wait_procs([self.process], timeout=1)
        psutil.wait_procs(killed, timeout=1)  # they are the supervisor's children now
        self.connection.close()


class WorkerPool:
    """Workers that are kept between batches. It starts with one call at a time."""

    def __init__(self, owner: Connection, limit: float, most: int, setup: Call | None) -> None:
        self._owner, self._limit, self._most, self._setup = owner, limit, most, setup
        self._idle: list[_Worker] = []
        self._busy: dict[int, _Worker] = {}  # by descriptor
        self._events = select.poll()
        self._events.register(owner, select.POLLIN)
        self._window = 1
        self._wall_s = self._cpu_s = 0.005  # the first calls are too short to measure
        self._cores = len(os.sched_getaffinity(0))

    def map(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        # Shuffled, so that one row on which the function hangs is not taken for all of them.
        waiting = random.Random(0).sample(range(len(arguments)), len(arguments))
        hangs, timed_out = 0, (False, f"timed out after {self._limit:g} s")
        while len(outcomes) < len(arguments):
            self._hand_out(waiting, function, arguments)
            for worker, outcome in self._finished():
                hangs += outcome is None
                if worker.call is not None:
                    outcomes[worker.call], worker.call = outcome or timed_out, None
                elif outcome and outcome[0]:
                    continue  # it has loaded
                elif loaded := len(self._idle) + sum(it.call is not None for it in self._busy.values()):
                    self._most = loaded  # there may be no memory for more
                else:
                    cause = outcome[1] if outcome else f"it did not load in {START_TIMEOUT_S} s"
                    outcomes |= dict.fromkeys(waiting, (False, cause))
                    waiting = []
            if len(outcomes) == hangs >= _HANGS_TO_GIVE_UP:
                outcomes |= dict.fromkeys(waiting, timed_out)
                waiting = []
        return [outcomes[index] for index in range(len(arguments))]

    def _hand_out(self, waiting: list[int], function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Give waiting calls to idle workers, and fork more workers if there is room and need."""
        while waiting and len(self._busy) < self._width():
            if self._idle:
                self._watch(worker := self._idle.pop())
                worker.call, worker.deadline = waiting.pop(), time.monotonic() + self._limit
                with contextlib.suppress(OSError):  # it has died, which the next read shows
                    worker.connection.send((function, arguments[worker.call]))
            elif len(self._busy) < len(waiting):
                others = [it.connection for it in self._busy.values()]
                self._watch(_Worker([self._owner, *others], self._setup))
            else:
                return

    def _width(self) -> int:
        """Return how many calls to have in flight: one a core, or more if they mostly wait."""
        for_the_cores = self._cores * max(self._wall_s / self._cpu_s / 2, 1)
        return int(min(self._most, self._window, for_the_cores))

    def _watch(self, worker: _Worker) -> None:
        self._busy[worker.connection.fileno()] = worker
        self._events.register(worker.connection, select.POLLIN)

    def _finished(self) -> list[tuple[_Worker, Outcome | None]]:
        """Wait for some workers to answer or to run out of time. The outcome of the latter is None."""
        first_deadline = min(worker.deadline for worker in self._busy.values())
        now = time.monotonic()  # before the poll, so that a worker which has answered is never late
        ready = dict(self._events.poll(max(first_deadline - now, 0) * 1000))
        if self._owner.fileno() in ready:  # it sends nothing during a batch, so it has gone
            raise EOFError
        finished = []
        late = [number for number, it in self._busy.items() if it.deadline <= now]
        for descriptor in {*ready, *late}:
            self._events.unregister(descriptor)
            worker = self._busy.pop(descriptor)
            finished.append((worker, self._receive(worker) if descriptor in ready else None))
            if descriptor not in ready:
                worker.kill()
                self._window = max(self._window // 2, 1)
        return finished

    def _receive(self, worker: _Worker) -> Outcome:
        try:
            outcome, wall_s, cpu_s = worker.connection.recv()
        except (EOFError, OSError):
            worker.kill()
            return False, "crashed its process"
        if worker.call is None and not outcome[0]:
            worker.kill()
            return outcome
        self._idle.append(worker)
        if worker.call is not None:
            self._wall_s, self._cpu_s = self._wall_s + wall_s, self._cpu_s + cpu_s
            # Calls that queue for a core or a server get slower with each one that is added.
            step = (wall_s < self._limit / 4) - (wall_s > self._limit / 2)
            self._window = min(max(self._window + step, 1), self._most)
        return outcome


def _serve(connection: Connection, setup: Call | None) -> None:
    adopt_orphans()
    connection.send((outcome_of(setup) if setup else (True, None), 0, 0))
    while True:
        call = connection.recv()
        started, used = time.monotonic(), _cpu_seconds()
        outcome = outcome_of(call)
        connection.send((outcome, time.monotonic() - started, _cpu_seconds() - used))


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that even those that a reward has detached are found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(parent: psutil.Process) -> set[psutil.Process]:
    """Kill all that a process has started, and return them for their parent to reap."""
    killed: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(_KILL_ROUNDS):
            killed.update(found := parent.children(recursive=True))
            if not [process for process in found if _kill(process)]:
                break
    return killed


def _kill(process: psutil.Process) -> bool:
    """Kill a process, and return whether it was still alive."""
    with contextlib.suppress(psutil.Error):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False


def outcome_of(call: Call) -> Outcome:
    try:
        return True, call[0](*call[1])
    except Exception as error:
        return False, f"{type(error).__name__}: {error}{_place_of(error)}"


def _place_of(error: Exception) -> str:
    """Return the innermost line outside any library, or else the outermost line outside this package."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(Path(it.filename), it.lineno) for it in frames if not it.filename.startswith("<")]
    called = [it for it in places if not any(map(it[0].is_relative_to, _LIBRARIES))]
    own = [it for it in called if "site-packages" not in it[0].parts]
    return "".join(f" ({file.name}, line {line})" for file, line in own[-1:] or called[:1])
