"""Gets a stage's result: reuses a stored one, or submits the job, follows it and commits its output."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.results.manifest import describe, digest
from omnigrpo.core.results.slot import DamagedResultError, Result, Slot
from omnigrpo.infra.host.display import Bar, Display, open_display
from omnigrpo.infra.host.home import lock_file
from omnigrpo.infra.host.secrets import redacted
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.journal import StageProgress
from omnigrpo.infra.jobs.runtime import (
    JobError,
    JobPausedError,
    JobRequest,
    JobStoppedError,
    Runtime,
    Status,
)
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.runtimes.choice import open_runtime
from omnigrpo.infra.storage.disks import lack_of_space
from omnigrpo.tasks.stages.job_monitor import (
    POLL_SECONDS,
    JobCallbacks,
    JobMonitor,
    lost_cluster_as_crash,
    saving_at_ctrl_c,
)
from omnigrpo.tasks.stages.keys import StageJob


class StageRunner:
    def __init__(self, cluster: ClusterSettings, display: Display):
        self.display = display
        self._cluster = cluster
        self._stack = contextlib.ExitStack()
        self._runtime: Runtime | None = None

    def close_runtime(self) -> None:
        self._runtime = None
        self._stack.close()

    def build(self, job: StageJob, label: str, callbacks: JobCallbacks) -> Result:
        """Return the job's result under OMNIGRPO_HOME, and build it if it is missing or damaged."""

        def find_or_clear() -> Result | None:
            try:
                return job.slot.find()
            except DamagedResultError:
                self.display.say(f"The stored result {job.slot.folder} is damaged. Making it again.")
                shutil.rmtree(job.slot.folder)
                return None

        return self._fill(job, job.slot, label, callbacks, find_or_clear)

    def build_into(self, job: StageJob, out: Path) -> Result:
        """Build the job's result in a user's folder, from which nothing is ever removed."""
        slot = Slot(out.expanduser().resolve(), job.key)
        return self._fill(job, slot, job.stage, JobCallbacks(), slot.find)

    def _fill(
        self,
        job: StageJob,
        slot: Slot,
        label: str,
        callbacks: JobCallbacks,
        find: Callable[[], Result | None],
    ) -> Result:
        bar = self.display.bar(label, callbacks.progress)
        try:
            if (result := _intact(slot)) is None:
                with _exclusively(job.history or slot.folder, bar):
                    result = find() or self._make(job, slot, bar, callbacks)
        except BaseException as error:
            bar.end(outcome_of(error), succeeded=False)
            raise
        bar.end("reused" if result.reused else "done", succeeded=True)
        for note in result.summary.get("notes", []):
            self.display.say(f"{label}: {note}")
        return result

    def _make(self, job: StageJob, slot: Slot, bar: Bar, callbacks: JobCallbacks) -> Result:
        slot.check_writable()
        folder = JobFolder(slot.staging)
        # A job on an existing cluster may have finished after its flow was killed.
        summary = folder.read_outcome().summary if folder.out.is_dir() else None
        if summary is None:
            summary = self._run_job(job, folder, bar, callbacks)
        if provenance := folder.read_provenance():
            summary = summary | {"made_by": provenance}
        bar.update(StageProgress(note="hashing the result"))
        if slot == job.slot:
            folder.keep_journal()
        result = slot.commit(folder.out, describe(folder.out, job.stage, job.inputs, summary))
        shutil.rmtree(folder.path)
        return result

    def _run_job(self, job: StageJob, folder: JobFolder, bar: Bar, callbacks: JobCallbacks) -> Summary:
        """Run the job, and again after each crash that left a newer checkpoint. Other crashes are raised."""
        while True:
            saved = job.saved_step()
            callbacks.launching()
            bar.update(StageProgress(note="starting"))
            try:
                with saving_at_ctrl_c(job, folder, callbacks, self.display.say) as with_ctrl_c:
                    return self._attempt(job, folder, bar, with_ctrl_c)
            except JobError as error:
                if type(error) is not JobError:
                    raise
                # A crash may have taken a node with it, or left workers behind. The retry starts clean.
                self.close_runtime()
                if (step := job.saved_step()) <= saved:
                    raise
                self.display.say(notice := f"{error}\nIt has saved step {step}, and resumes from there.")
                callbacks.log(f"{notice}\n")

    def _attempt(self, job: StageJob, folder: JobFolder, bar: Bar, callbacks: JobCallbacks) -> Summary:
        def log(text: str) -> None:
            self.display.job_log(text)
            callbacks.log(text)

        request = job_request(job, folder)
        with lost_cluster_as_crash():
            # Opened on first use: a run that reuses everything starts no cluster.
            runtime = self._runtime = self._runtime or self._stack.enter_context(open_runtime(self._cluster))
            attached = runtime.attach(request.key)
        if attached is None:
            _write_job_folder(job, folder)
            folder.write_provenance(runtime.provenance())  # for a flow that finds the job finished
        monitor = JobMonitor(
            folder, job.log_file, bar, dataclasses.replace(callbacks, log=log), attached=bool(attached)
        )
        try:
            status = monitor.follow(runtime, request, attached)
            summary = _summary_of(job, status, folder, monitor)
        except BaseException:
            if monitor.job_ended:  # a job that may still be running needs its folder
                folder.discard_attempt()
            raise
        # Some runtimes learn the image's digest only from the job.
        folder.write_provenance(runtime.provenance() | folder.read_provenance())
        return summary


@contextlib.contextmanager
def open_runner(cluster: ClusterSettings) -> Iterator[StageRunner]:
    with open_display() as display:
        runner = StageRunner(cluster, display)
        try:
            yield runner
        finally:
            runner.close_runtime()


def _summary_of(job: StageJob, status: Status, folder: JobFolder, monitor: JobMonitor) -> Summary:
    stage, outcome = job.stage, folder.read_outcome()
    if status == "succeeded" and outcome.summary is not None:
        return outcome.summary
    if outcome.refusal:
        raise (WatchdogError if outcome.by_watchdog else UserError)(redacted(outcome.refusal))
    if outcome.paused:
        raise JobPausedError(f"The {stage} job saved and stopped: {outcome.paused}")
    if status == "stopped":
        raise JobStoppedError(f"The {stage} job was stopped. Run again to continue.")
    cause = redacted(outcome.crash or "\n".join(["its log ends", *monitor.tail]))
    if full := lack_of_space(folder.path, job.history):
        cause = f"{full}\n{cause}"
    raise JobError(f"The {stage} job failed: {cause}\nThe whole log is {monitor.log_file}")


def job_request(job: StageJob, folder: JobFolder) -> JobRequest:
    """Return the runtime's request. Its key has the folder, as several homes may share a cluster."""
    key = f"omnigrpo-{job.stage}-{digest(str(folder.path))}"
    return JobRequest(key, job.module, folder.path, job.gpus, job.resources)


def _intact(slot: Slot) -> Result | None:
    """Return an undamaged result. This takes no lock, so it never waits for a longer run of the training."""
    with contextlib.suppress(DamagedResultError):
        return slot.find()
    return None


def _write_job_folder(job: StageJob, folder: JobFolder) -> None:
    folder.forget_outcome()
    folder.write_spec(job.spec(out=folder.out, work=folder.work, **job.fields))
    if job.history:
        folder.continue_journal(job.history / "journal")


@contextlib.contextmanager
def _exclusively(folder: Path, bar: Bar) -> Iterator[None]:
    lock = FileLock(lock_file(digest(str(folder))))
    while True:
        try:
            held = lock.acquire(timeout=POLL_SECONDS, poll_interval=POLL_SECONDS)
            break
        except Timeout:
            bar.update(StageProgress(note="waiting for another run that is making this"))
    with held:
        yield


def outcome_of(error: BaseException) -> str:
    if isinstance(error, UserError):
        return "refused"
    if isinstance(error, JobPausedError):
        return "paused"
    return "failed" if isinstance(error, Exception) and not isinstance(error, JobStoppedError) else "stopped"
