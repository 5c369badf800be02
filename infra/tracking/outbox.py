"""Sends to a server in the background and in order, and outlasts its outages."""

import queue
import threading
import time
from collections.abc import Callable

ATTEMPTS = 3
PAUSE_SECONDS = 1.0


class Outbox:
    def __init__(self, ping: Callable[[], object], warn: Callable[[str], None]):
        """`ping` raises while the server is down. That tells an outage from one bad message."""
        self._ping = ping
        self._warn = warn
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._last_contact = time.monotonic()
        self._closed = threading.Event()
        threading.Thread(target=self._send_all, daemon=True).start()

    def put(self, send: Callable[[], object]) -> None:
        self._messages.put(send)

    def flush(self, patience: float) -> bool:
        """Wait until everything is sent. False if nothing got through for `patience` seconds."""
        done = threading.Event()
        self._last_contact = time.monotonic()
        self.put(done.set)
        while not done.wait(0.1):
            if time.monotonic() - self._last_contact > patience:
                return False
        return True

    def close(self) -> None:
        """Send no more. What is left is on disk, for another flow to send."""
        self._closed.set()
        self.put(lambda: None)

    def _send_all(self) -> None:
        while not self._closed.is_set():
            self._send(self._messages.get())
            self._last_contact = time.monotonic()

    def _send(self, send: Callable[[], object]) -> None:
        failures = 0
        while not self._closed.is_set() and (error := _attempt(send)) is not None:
            if _attempt(self._ping) is not None:
                self._await_server()
            elif (failures := failures + 1) == ATTEMPTS:
                self._warn(f"MLflow refused a record, which the next run offers once more: {error}")
                return

    def _await_server(self) -> None:
        self._warn("MLflow does not answer. The run goes on, and its records follow when MLflow is back.")
        while _attempt(self._ping) is not None and not self._closed.wait(PAUSE_SECONDS):
            pass


def _attempt(action: Callable[[], object]) -> Exception | None:
    try:
        action()
    except Exception as error:  # whatever tracking raises, it must not end a run
        return error
    return None
