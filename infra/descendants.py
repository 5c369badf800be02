"""Ending the processes that this one has started."""

import contextlib
import signal
import time

import psutil

GIVE_UP_SECONDS = 30  # a process that is stuck in a driver outlasts even SIGKILL


def end_descendants(grace: float = 0) -> None:
    """`grace` is the seconds between SIGTERM and SIGKILL. It repeats, as they may start more meanwhile."""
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
