"""Following a job to its end: its log, its progress and its journal."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.display import Bar
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.journal import RESTART_MARK, Journal, JournalEntry, StageProgress
from omnigrpo.infra.jobs.runtime import UNFINISHED, Job, JobError, JobRequest, Runtime, Status
from omnigrpo.infra.storage.in_use_locks import hold

POLL_SECONDS = 0.5
TAIL_LINES = 25


@dataclass(frozen=True)
class Listener:
    """If one of these raises, the job is stopped, or never starts."""

    launching: Callable[[], None] = lambda: None
    log: Callable[[str], None] = lambda text: None
    entries: Callable[[Journal, list[JournalEntry]], None] = lambda journal, entries: None
    running: Callable[[JobFolder, float], None] = lambda folder, seconds: None
    progress: Callable[[StageProgress], None] = lambda progress: None


@contextlib.contextmanager
def in_contact() -> Iterator[None]:
    """Around calls to a runtime. A cluster that dies is a crash like the job's own, and worth a retry."""
    try:
        yield
    except (UserError, JobError):
        raise
    except Exception as error:
        raise JobError(redacted(f"The cluster was lost: {type(error).__name__}: {error}")) from None


class Follower:
    """Create it before the job is submitted."""

    def __init__(self, folder: JobFolder, log_file: Path, bar: Bar, listener: Listener, attached: bool):
        hold(log_file)
        self.log_file = log_file
        self.tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self.job_ended = False  # known for certain
        self._folder, self._journal, self._bar, self._listener = folder, folder.journal, bar, listener
        self._offset = 0
        self._size_at_start = 0 if attached else folder.journal.size + len(RESTART_MARK)
        self._unfinished_line = ""

    def follow(self, runtime: Runtime, request: JobRequest, job: Job | None) -> Status:
        """Submits the job if there is none. If we are interrupted, or fail, the job is stopped too."""
        try:
            with in_contact():
                job = job or runtime.submit(request)
            status = self._await_end(job)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to show
                if job := job or runtime.attach(request.key):  # it may have arrived as we were interrupted
                    job.cancel()
                    self._status(job)
                    self._pass_on_log(job)
            with contextlib.suppress(Exception):
                self._pass_on_entries()
            raise
        self._pass_on_entries()
        self._pass_on_log(job)
        return status

    def _await_end(self, job: Job) -> Status:
        seconds_running, last_look = 0.0, time.monotonic()
        while (status := self._status(job)) in UNFINISHED:
            self._pass_on_log(job)
            self._pass_on_entries()
            elapsed, last_look = (now := time.monotonic()) - last_look, now
            if status == "running":
                seconds_running += elapsed
                self._listener.running(self._folder, seconds_running)
            waiting = StageProgress(note="waiting for the cluster")
            self._bar.update(self._journal.read_progress() if status == "running" else waiting)
            time.sleep(POLL_SECONDS)
        return status

    def _status(self, job: Job) -> Status:
        with in_contact():
            status = job.status()
        self.job_ended = status not in UNFINISHED
        return status

    def _pass_on_log(self, job: Job) -> None:
        with in_contact():
            text = self._unfinished_line + job.read_log()
        # Whole lines only: half a secret would not be recognised.
        end = len(text) if self.job_ended else max(text.rfind("\n"), text.rfind("\r")) + 1
        text, self._unfinished_line = redacted(text[:end]), text[end:]
        if not text:
            return
        self.tail.extend(text.splitlines())
        with contextlib.suppress(OSError):  # on a full disk, the job's own error says more
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            with self.log_file.open("a", encoding="utf-8") as file:
                file.write(text)
        self._listener.log(text)

    def _pass_on_entries(self) -> None:
        # An earlier attempt's entries wait for this one's first, which shows the steps to be redone.
        if self._journal.size > max(self._size_at_start, self._offset):
            entries, self._offset = self._journal.read_entries(self._offset)
            self._listener.entries(self._journal, entries)
