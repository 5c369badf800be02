"""Follows a job to its end: passes on its log, progress and journal, and handles Ctrl-C."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.display import Bar
from omnigrpo.infra.host.interruption import Interrupted, first_ctrl_c_deferred
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.journal import RESTART_MARK, Journal, JournalEntry, StageProgress
from omnigrpo.infra.jobs.runtime import UNFINISHED, Job, JobError, JobRequest, Runtime, Status
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.tasks.stages.keys import StageJob

POLL_SECONDS = 0.5
TAIL_LINES = 25
SAVING = "Saving after this step. Press Ctrl-C again to stop at once, without that save."


@dataclass(frozen=True)
class JobCallbacks:
    """Functions that are called as a job runs. If one raises, the job is stopped or never starts."""

    launching: Callable[[], None] = lambda: None
    log: Callable[[str], None] = lambda text: None
    entries: Callable[[Journal, list[JournalEntry]], None] = lambda journal, entries: None
    running: Callable[[JobFolder, float], None] = lambda folder, seconds: None
    progress: Callable[[StageProgress], None] = lambda progress: None


@contextlib.contextmanager
def lost_cluster_as_crash() -> Iterator[None]:
    """Turn a runtime's unexpected error into a `JobError`, so that a lost cluster is retried like a crash."""
    try:
        yield
    except (UserError, JobError):
        raise
    except Exception as error:
        raise JobError(redacted(f"The cluster was lost: {type(error).__name__}: {error}")) from None


class JobMonitor:
    """Polls one job until it ends. Create it before the job is submitted."""

    def __init__(self, folder: JobFolder, log_file: Path, bar: Bar, callbacks: JobCallbacks, attached: bool):
        hold(log_file)
        self.log_file = log_file
        self.tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self.job_ended = False  # only once the runtime has said so
        self._folder, self._journal, self._bar, self._callbacks = folder, folder.journal, bar, callbacks
        self._offset = 0
        self._size_at_start = 0 if attached else folder.journal.size + len(RESTART_MARK)
        self._unfinished_line = ""

    def follow(self, runtime: Runtime, request: JobRequest, job: Job | None) -> Status:
        """Submit the job unless it is given, and wait for its end. An error or interruption here stops it."""
        try:
            with lost_cluster_as_crash():
                job = job or runtime.submit(request)
            status = self._await_end(job)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to show
                if job := job or runtime.attach(request.key):  # it may have arrived as we were interrupted
                    job.cancel()
                    self._status(job)
                    self._forward_log(job)
            with contextlib.suppress(Exception):
                self._forward_entries()
            raise
        self._forward_entries()
        self._forward_log(job)
        return status

    def _await_end(self, job: Job) -> Status:
        seconds_running, last_poll = 0.0, time.monotonic()
        while (status := self._status(job)) in UNFINISHED:
            self._forward_log(job)
            self._forward_entries()
            elapsed, last_poll = (now := time.monotonic()) - last_poll, now
            if status == "running":
                seconds_running += elapsed
                self._callbacks.running(self._folder, seconds_running)
            waiting = StageProgress(note="waiting for the cluster")
            self._bar.update(self._journal.read_progress() if status == "running" else waiting)
            time.sleep(POLL_SECONDS)
        return status

    def _status(self, job: Job) -> Status:
        with lost_cluster_as_crash():
            status = job.status()
        self.job_ended = status not in UNFINISHED
        return status

    def _forward_log(self, job: Job) -> None:
        with lost_cluster_as_crash():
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
        self._callbacks.log(text)

    def _forward_entries(self) -> None:
        # An earlier attempt's entries wait for this one's first, which shows the steps to be redone.
        if self._journal.size > max(self._size_at_start, self._offset):
            entries, self._offset = self._journal.read_entries(self._offset)
            self._callbacks.entries(self._journal, entries)


@contextmanager
def saving_at_ctrl_c(
    job: StageJob, folder: JobFolder, callbacks: JobCallbacks, say: Callable[[str], None]
) -> Iterator[JobCallbacks]:
    """Yield callbacks under which the first Ctrl-C saves a training, if it has unsaved steps."""
    is_running = False
    notices: list[str] = []

    def running(folder: JobFolder, seconds: float) -> None:
        nonlocal is_running
        is_running = True
        if notices:  # shown here, because the signal's handler may interrupt a write to the terminal
            say(notices.pop())
        callbacks.running(folder, seconds)

    def pause() -> bool:
        # Read now, as a step may have ended since the last poll.
        has_unsaved_steps = is_running and folder.journal.read_progress().done > job.saved_step()
        if has_unsaved_steps:
            folder.request_pause("Ctrl-C was pressed")
            notices.append(SAVING)
        return has_unsaved_steps

    if not job.history:
        yield callbacks
        return
    try:
        with first_ctrl_c_deferred(pause):
            yield dataclasses.replace(callbacks, running=running)
    except Interrupted as interruption:
        step = job.saved_step()
        interruption.add_note(
            f"Training is saved at step {step}."
            if step
            else "Training has no checkpoint, so it will restart."
        )
        raise
