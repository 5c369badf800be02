"""Follows one Slurm job through all of its allocations."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.processes import LogTail, exists_on_nfs
from omnigrpo.infra.jobs.runtime import UNFINISHED, Status
from omnigrpo.infra.runtimes.slurm import allocation as files
from omnigrpo.infra.runtimes.slurm.allocation import AllocationFolder

CANCEL_SECONDS = 20
LONGEST_POLL_SECONDS = 30  # all the cluster's users share the controller

# Any other state counts as pending.
STATUSES: dict[str, Status] = {
    **dict.fromkeys(("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"), "running"),
    **dict.fromkeys(("FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"), "failed"),
    "PREEMPTED": "failed",
    "COMPLETED": "succeeded",
    "CANCELLED": "stopped",
}
# Slurm accepts a job with one of these reasons, but keeps it in the queue for ever.
NEVER_STARTS = re.compile(
    r"PartitionTimeLimit|PartitionConfig|DependencyNeverSatisfied"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
# Slurm holds a job whose launch failed, though it may well start on other nodes.
FAILED_LAUNCH = re.compile(r".*fail.*requeued.held")
# Releasing a job that is held for one of these reasons would not help.
HELD_FOR_GOOD = re.compile(r"BadConstraints|JobHoldMaxRequeue|Reservation(Deleted| .* was deleted)")
MOST_RELEASES = 3
HOLD_SECONDS = 3600  # for any other hold, such as an administrator's


class SlurmError(OSError):
    """A Slurm command failed. The message is its standard error."""


def call(*command: str, environment: Mapping[str, str] | None = None, seconds: float = 120) -> str:
    if environment is None:  # a user's defaults for these would hide jobs, or ask questions
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]} did not answer in {seconds:.0f} s") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout.decode(errors="replace")


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str
    partitions: str
    folder: str
    is_held: bool = False

    @property
    def status(self) -> Status:
        return STATUSES.get(self.state, "pending")


def squeue(key: str) -> list[QueuedJob]:
    """Return this user's jobs named `key`. Slurm forgets a job some minutes after it ends."""
    options = [f"--name={key}", "--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
    lines = call("squeue", *options, "--format=%i\t%T\t%r\t%P\t%Z\t%Q").splitlines()
    return [
        QueuedJob(id, state, reason, partitions, folder, is_held=priority == ["0"])
        for id, state, reason, partitions, folder, *priority in (line.split("\t") for line in lines)
    ]


class SlurmJob:
    def __init__(self, key: str, id: str, folder: Path):
        self.id = id
        self._key, self._folder = key, AllocationFolder(folder)
        self._log = LogTail(folder / files.LOG)
        self._status: Status = "pending"
        self._files: set[Path] = set()
        self._releases = 0
        self._changed = self._next_poll = self._held_since = time.monotonic()

    def status(self) -> Status:
        if self._status in UNFINISHED and self._poll_is_due():
            try:
                self._status = self._ask()
            except OSError as error:  # the job runs on without its controller
                self._log.remark(f"Slurm does not answer ({error}). Still following job {self.id}.")
            if self._status not in UNFINISHED:
                exists_on_nfs(self._folder.path)  # so that NFS shows the outcome beside it
        return self._status

    def read_log(self) -> str:
        return self._log.read()

    def cancel(self) -> None:
        deadline = time.monotonic() + CANCEL_SECONDS
        call("scancel", "--quiet", self.id)
        while (job := self._find()) and job.status in UNFINISHED and time.monotonic() < deadline:
            if job.state == "PENDING":  # it was requeueing itself just then
                call("scancel", "--quiet", self.id)
            time.sleep(0.5)
        self._next_poll = 0

    def _poll_is_due(self) -> bool:
        """Return whether to ask Slurm: each second after the job's files change, then ever more rarely."""
        now = time.monotonic()
        if (found := set(self._folder.path.glob("*"))) != self._files:
            self._files, self._changed, self._next_poll = found, now, now
        if due := now >= self._next_poll:
            self._next_poll = now + min(1 + (now - self._changed) / 10, LONGEST_POLL_SECONDS)
        return due

    def _find(self) -> QueuedJob | None:
        return next((job for job in squeue(self._key) if job.id == self.id), None)

    def _ask(self) -> Status:
        if (job := self._find()) is None:
            return self._status_once_forgotten()
        if job.state == "PENDING" and NEVER_STARTS.fullmatch(job.reason) and "," not in job.partitions:
            raise UserError(
                f"Slurm will never start job {self.id}: {job.reason}. Change the recipe's cluster.slurm "
                "section; `scontrol show partition` and `sacctmgr show qos` list the limits."
            )
        if job.status == "pending" and self._handle_hold(job):
            return "pending"
        self._held_since = time.monotonic()
        too_late = job.state == "TIMEOUT" and self._folder.read(files.EXIT_STATUS) == files.CONTINUE
        if (job.state == "PREEMPTED" or too_late) and self._requeue():
            return "pending"
        if job.status == "pending":
            self._log.remark(f"Slurm job {self.id} is waiting: {job.state.lower()} ({job.reason}).")
        elif job.status == "failed":
            unseen = f" It wrote no log: do the nodes see {self._folder.path}?"
            hint = "" if self._folder.has(files.LOG) else unseen
            self._log.remark(f"Slurm job {self.id} ended as {job.state} ({job.reason}).{hint}")
        return job.status

    def _handle_hold(self, job: QueuedJob) -> bool:
        """Release a job whose launch failed, or refuse one that stays held. Return whether it was held."""
        if FAILED_LAUNCH.fullmatch(job.reason):
            if self._releases == MOST_RELEASES:
                raise UserError(
                    f"Slurm could not launch job {self.id} in {MOST_RELEASES + 1} tries: {job.reason}. "
                    f"`sinfo -R` shows nodes whose prolog failed. The nodes must see {self._folder.path}."
                )
            self._releases += 1
            self._log.remark(f"Slurm could not launch job {self.id}. Releasing it ({self._releases}).")
            call("scontrol", "release", self.id)
            return True
        if not job.is_held:
            return False
        if HELD_FOR_GOOD.fullmatch(job.reason) or time.monotonic() - self._held_since > HOLD_SECONDS:
            raise UserError(
                f"Slurm holds job {self.id}, and will not start it: {job.reason}. Check the recipe's "
                "cluster.slurm section, or ask the cluster's administrators. Any saves are kept."
            )
        self._log.remark(
            f"Slurm job {self.id} is held ({job.reason}). It is cancelled unless `scontrol release "
            f"{self.id}` frees it within {HOLD_SECONDS // 60} minutes."
        )
        return True

    def _requeue(self) -> bool:
        """Requeue a job that could not do so itself, as some partitions cancel what they preempt."""
        try:
            call("scontrol", "requeue", self.id)
        except OSError as error:
            self._log.remark(f"Slurm refused to requeue the job: {error}")
            return False
        return True

    def _status_once_forgotten(self) -> Status:
        if self._folder.read(files.EXIT_STATUS) == "0":
            return "succeeded"
        self._log.remark(f"Slurm no longer lists job {self.id}. `sacct -j {self.id}` tells how it ended.")
        return "failed"
