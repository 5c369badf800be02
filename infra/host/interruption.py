"""Lets a command clean up when Ctrl-C or another signal stops it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(BaseException):
    """Raised with a signal's number, so that jobs are stopped and servers released on the way out."""


@contextmanager
def first_ctrl_c_deferred(defer: Callable[[], bool]) -> Iterator[None]:
    """Call `defer` at the first Ctrl-C. If it agrees, the signal acts only when the block ends.

    A second Ctrl-C acts at once.
    """
    usual = signal.getsignal(signal.SIGINT)
    deferred = False

    def first(number: int, _frame: FrameType | None) -> None:
        nonlocal deferred
        signal.signal(number, usual)
        if not (deferred := defer()):
            signal.raise_signal(number)

    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, first)
    try:
        yield
    except (Interrupted, KeyboardInterrupt):
        deferred = False
        raise
    finally:
        signal.signal(signal.SIGINT, usual)
        if deferred:
            signal.raise_signal(signal.SIGINT)
