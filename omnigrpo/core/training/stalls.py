"""Ends a job that has stopped moving, as when one rank hangs in a collective."""

import signal
import threading
from typing import Self

_SIGNAL = signal.SIGRTMIN  # the named ones belong to schedulers and test runners


class StallError(RuntimeError):
    """Not the user's fault, and worth another attempt."""


class StallAlarm:
    """Use it in the main thread, and call `reset` whenever something has moved."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._timer: threading.Timer | None = None
        self._last = ""
        self._rang = False

    def reset(self, last: str, extra_seconds: float = 0) -> None:
        """Start the clock again. `extra_seconds` allows for a wait that has a limit of its own."""
        self._cancel()
        self._last = last
        self._timer = threading.Timer(60 * self._minutes + extra_seconds, self._ring)
        self._timer.daemon = True
        self._timer.start()

    def _ring(self) -> None:
        self._rang = True
        signal.pthread_kill(self._thread, _SIGNAL)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        # It raises KeyboardInterrupt, the only error that ends one of Ray's waits.
        self._handler = signal.signal(_SIGNAL, signal.default_int_handler)
        self.reset("the start")
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._cancel()
        signal.signal(_SIGNAL, self._handler)
        if self._rang and error:
            raise StallError(
                f"The job has stalled: no step or batch has ended in the {self._minutes:g} minutes since "
                f"{self._last}. Any saves are kept. If one takes that long, raise "
                "train.watchdog.stall_minutes."
            ) from error
