"""Following a job to its end: its log, its progress and its journal."""

import collections
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.infra.display import Bar
from omnigrpo.infra.job_folder import JobFolder
from omnigrpo.infra.journal import RESTART_MARK, Entry, Journal
from omnigrpo.infra.runtimes.runtime import UNFINISHED, Job, Status

POLL_SECONDS = 0.5
TAIL_LINES = 25


@dataclass(frozen=True)
class Listener:
    launching: Callable[[], None] = lambda: None  # may raise, and then no job starts
    log: Callable[[str], None] = lambda text: None
    entries: Callable[[Journal, list[Entry]], None] = lambda journal, entries: None
    running: Callable[[JobFolder, float], None] = lambda folder, seconds: None


class Follower:
    """Create it before the job is submitted."""

    def __init__(self, folder: JobFolder, log_file: Path, bar: Bar, listener: Listener, attached: bool):
        self.log_file = log_file
        self.tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._folder, self._journal, self._bar, self._listener = folder, folder.journal, bar, listener
        self._offset = 0
        self._size_at_start = 0 if attached else folder.journal.size + len(RESTART_MARK)

    def follow(self, job: Job) -> Status:
        """If we are interrupted, or fail, the job is stopped too."""
        seconds_running, last_look = 0.0, time.monotonic()
        try:
            while (status := job.status()) in UNFINISHED:
                self._pass_on(job)
                elapsed, last_look = (now := time.monotonic()) - last_look, now
                if status == "running":
                    seconds_running += elapsed
                    self._listener.running(self._folder, seconds_running)
                    self._bar.update(self._journal.read_progress())
                time.sleep(POLL_SECONDS)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to show
                job.cancel()
                self._pass_on(job)
            raise
        self._pass_on(job)
        return status

    def _pass_on(self, job: Job) -> None:
        if text := job.read_log():
            self.tail.extend(text.splitlines())
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            with self.log_file.open("a", encoding="utf-8") as file:
                file.write(text)
            self._listener.log(text)
        # An earlier attempt's entries wait for this one's first, which shows the steps to be redone.
        if self._journal.size > max(self._size_at_start, self._offset):
            entries, self._offset = self._journal.read_entries(self._offset)
            self._listener.entries(self._journal, entries)
