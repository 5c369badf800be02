"""From a plan to its result: reuse a finished one, or submit the job, follow it and commit."""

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
from omnigrpo.infra.host.home import home, lock_file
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
from omnigrpo.tasks.stages.job_monitor import POLL_SECONDS, Follower, Listener, in_contact
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.stopping import saving_at_ctrl_c


class StageRunner:
    def __init__(self, cluster: ClusterSettings, display: Display):
        self.display = display
        self._cluster = cluster
        self._stack = contextlib.ExitStack()
        self._runtime: Runtime | None = None

    def close_runtime(self) -> None:
        self._runtime = None
        self._stack.close()

    def build(self, plan: StageJob, label: str, listener: Listener) -> Result:
        """The result under OMNIGRPO_HOME. A damaged one is made again."""

        def find_or_clear() -> Result | None:
            try:
                return plan.slot.find()
            except DamagedResultError:
                self.display.say(f"The stored result {plan.slot.folder} is damaged. Making it again.")
                shutil.rmtree(plan.slot.folder)
                return None

        return self._fill(plan, plan.slot, label, listener, find_or_clear)

    def build_into(self, plan: StageJob, out: Path) -> Result:
        """The result in a folder of the user's, from which nothing is ever removed."""
        slot = Slot(out.expanduser().resolve(), plan.key)
        return self._fill(plan, slot, plan.stage, Listener(), slot.find)

    def _fill(
        self, plan: StageJob, slot: Slot, label: str, listener: Listener, find: Callable[[], Result | None]
    ) -> Result:
        bar = self.display.bar(label, listener.progress)
        try:
            if (result := _intact(slot)) is None:
                with _exclusively(plan.history or slot.folder, bar):
                    result = find() or self._make(plan, slot, bar, listener)
        except BaseException as error:
            bar.end(ending(error), succeeded=False)
            raise
        bar.end("reused" if result.reused else "done", succeeded=True)
        for note in result.summary.get("notes", []):
            self.display.say(f"{label}: {note}")
        return result

    def _make(self, plan: StageJob, slot: Slot, bar: Bar, listener: Listener) -> Result:
        slot.check_writable()
        folder = JobFolder(slot.staging)
        # A job on an existing cluster may have finished after its flow was killed.
        summary = folder.read_outcome().summary if folder.out.is_dir() else None
        if summary is None:
            summary = self._run_job(plan, folder, bar, listener)
        if provenance := folder.read_provenance():
            summary = summary | {"made_by": provenance}
        bar.update(StageProgress(note="hashing the result"))
        if slot == plan.slot:
            folder.keep_journal()
        result = slot.commit(folder.out, describe(folder.out, plan.stage, plan.inputs, summary))
        shutil.rmtree(folder.path)
        return result

    def _run_job(self, plan: StageJob, folder: JobFolder, bar: Bar, listener: Listener) -> Summary:
        """Run the job, and again after each crash that left a later save. Other crashes are the caller's."""
        while True:
            saved = plan.saved_step()
            listener.launching()
            bar.update(StageProgress(note="starting"))
            try:
                with saving_at_ctrl_c(plan, folder, listener, self.display.say) as watching:
                    return self._attempt(plan, folder, bar, watching)
            except JobError as error:
                if type(error) is not JobError:
                    raise
                # A crash may have taken a node with it, or left workers behind. The retry starts clean.
                self.close_runtime()
                if (step := plan.saved_step()) <= saved:
                    raise
                self.display.say(notice := f"{error}\nIt has saved step {step}, and resumes from there.")
                listener.log(f"{notice}\n")

    def _attempt(self, plan: StageJob, folder: JobFolder, bar: Bar, listener: Listener) -> Summary:
        def log(text: str) -> None:
            self.display.job_log(text)
            listener.log(text)

        request = job_request(plan, folder)
        with in_contact():
            # Opened on first use: a run that reuses everything starts no cluster.
            runtime = self._runtime = self._runtime or self._stack.enter_context(open_runtime(self._cluster))
            job = runtime.attach(request.key)
        if job is None:
            _lay_out(plan, folder)
            folder.write_provenance(runtime.provenance())  # for a flow that finds the job finished
        log_file = home() / "logs" / f"{plan.stage}-{plan.key}.log"
        follower = Follower(folder, log_file, bar, dataclasses.replace(listener, log=log), attached=bool(job))
        try:
            status = follower.follow(runtime, request, job)
            summary = _summary_of(plan, status, folder, follower)
        except BaseException:
            if follower.job_ended:  # one that may still run would go on to fill half a folder
                folder.discard_attempt()
            raise
        # Some runtimes learn the image's digest only from the job.
        folder.write_provenance(runtime.provenance() | folder.read_provenance())
        return summary


@contextlib.contextmanager
def open_runner(cluster: ClusterSettings) -> Iterator[StageRunner]:
    with open_display() as display:
        builder = StageRunner(cluster, display)
        try:
            yield builder
        finally:
            builder.close_runtime()


def _summary_of(plan: StageJob, status: Status, folder: JobFolder, follower: Follower) -> Summary:
    stage, outcome = plan.stage, folder.read_outcome()
    if status == "succeeded" and outcome.summary is not None:
        return outcome.summary
    if outcome.refusal:
        raise (WatchdogError if outcome.by_watchdog else UserError)(redacted(outcome.refusal))
    if outcome.paused:
        raise JobPausedError(f"The {stage} job saved and stopped: {outcome.paused}")
    if status == "stopped":
        raise JobStoppedError(f"The {stage} job was stopped. Run again to continue.")
    cause = redacted(outcome.crash or "\n".join(["its log ends", *follower.tail]))
    if full := lack_of_space(folder.path, plan.history):
        cause = f"{full}\n{cause}"
    raise JobError(f"The {stage} job failed: {cause}\nThe whole log is {follower.log_file}")


def job_request(plan: StageJob, folder: JobFolder) -> JobRequest:
    """Keyed by its folder, because runs with different homes may share a cluster."""
    key = f"omnigrpo-{plan.stage}-{digest(str(folder.path))}"
    return JobRequest(key, plan.module, folder.path, plan.gpus, plan.resources)


def _intact(slot: Slot) -> Result | None:
    """Reuse needs no lock, and so never waits for a longer run of the same training."""
    with contextlib.suppress(DamagedResultError):
        return slot.find()
    return None


def _lay_out(plan: StageJob, folder: JobFolder) -> None:
    folder.forget_outcome()
    folder.write_spec(plan.spec(out=folder.out, work=folder.work, **plan.fields))
    if plan.history:
        folder.continue_journal(plan.history / "journal")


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


def ending(error: BaseException) -> str:
    if isinstance(error, UserError):
        return "refused"
    if isinstance(error, JobPausedError):
        return "paused"
    return "failed" if isinstance(error, Exception) and not isinstance(error, JobStoppedError) else "stopped"
