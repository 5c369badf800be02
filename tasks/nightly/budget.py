"""Holds a night to its GPU-hours: checks them before each job, charges them, and pauses training."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import digest
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobPausedError
from omnigrpo.infra.storage.nights import StateFile, nights_folder
from omnigrpo.tasks.stages.keys import StageJob

NIGHTS_KEPT = 366


class Pace(BaseModel):
    """In seconds, as measured on the last job that ended well."""

    least: float = 0  # the whole job; for training, until its first step was done
    step: float = 0  # the longest
    last_save: float = 0  # from the last step until the devices were free


class OpenJob(BaseModel):
    night: str
    account: str
    devices: int
    seen_at: float  # charged up to this time


class Ledger(StateFile):
    nights: dict[str, dict[str, float]] = {}  # noqa: RUF012 (GPU-seconds, by night and then by account)
    open_jobs: dict[Path, OpenJob] = {}  # noqa: RUF012
    recipe: str = ""  # the digest of the one that the paces were measured on
    paces: dict[str, Pace] = {}  # noqa: RUF012

    def spent(self, night: str) -> float:
        return sum(self.nights.get(night, {}).values())

    def charge(self, job: OpenJob, seconds: float) -> None:
        accounts = self.nights.setdefault(job.night, {})
        accounts[job.account] = accounts.get(job.account, 0) + job.devices * seconds
        for night in sorted(self.nights)[:-NIGHTS_KEPT]:
            del self.nights[night]

    def settle(self, tonight: str) -> None:
        """On a cluster, a job outlives a flow that is killed. Charge it up to its last sign of life."""
        for folder, job in list(self.open_jobs.items()):
            if (last := _last_written(JobFolder(folder))) > job.seen_at:
                self.charge(job, last - job.seen_at)
                job.seen_at = last
            if job.night != tonight:
                del self.open_jobs[folder]


def _last_written(folder: JobFolder) -> float:
    times = [0.0]
    for path in (*folder.path.glob("*"), *folder.journal.folder.glob("*")):
        with contextlib.suppress(FileNotFoundError):  # the job may be at work
            times.append(path.stat().st_mtime)
    return max(times)


HOUR = 3600
MONITOR = "monitor"  # the account of the scheduled evaluation; other jobs are charged by stage
WRITE_SECONDS = 2  # what a killed flow can fail to record
SAFETY = 1.5  # on the time that stopping is expected to take
# Until a save has been timed. It holds bf16 weights, and six times that of optimizer state.
SAVE_SIZE, SAVE_BYTES_PER_SECOND, SHUTDOWN_SECONDS = 7, 500e6, 15


class OverBudgetError(JobPausedError):
    """A job was not started, as it would not fit in what is left of the night."""


@dataclass
class _Watched:
    plan: StageJob
    folder: JobFolder
    entry: OpenJob
    journal_offset: int
    expected: Pace
    measured: Pace = field(default_factory=Pace)
    seconds: float = 0
    last_step_at: float = 0


class Budget:
    """Give `check` and `watch` to a session, inside this context and inside the recipe's `turn`."""

    def __init__(self, recipe: Recipe, night: str, gpu_hours: float | None, monitoring: bool = False):
        self._recipe, self._night, self._monitoring = recipe, night, monitoring
        self._limit = gpu_hours * HOUR if gpu_hours else math.inf
        self._file = nights_folder(recipe.name) / "ledger.json"
        self._job: _Watched | None = None
        self._written_at = -math.inf

    def __enter__(self) -> Self:
        self._ledger = Ledger.read(self._file)
        self._ledger.settle(self._night)
        if self._ledger.recipe != (recipe := digest(self._recipe.model_dump(mode="json"))):
            self._ledger.recipe, self._ledger.paces = recipe, {}
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._end_job(well=error is None or isinstance(error, JobPausedError))

    @property
    def used_hours(self) -> float:
        return self._ledger.spent(self._night) / HOUR

    def check(self, plan: StageJob) -> None:
        """Only training can stop half-way. Any other job starts only if all of it fits."""
        self._end_job(well=bool(self._job and self._job.plan.key != plan.key))  # else this is a retry
        if self._monitoring or not (devices := self._devices(plan)):
            return
        pace = self._expected(plan)
        needed = devices * (pace.least + SAFETY * pace.last_save)
        needs = f"The {plan.stage} job needs at least {needed / HOUR:.3g} GPU-hours"
        if needed > (whole := self._limit - self._monitor_cost()):
            raise UserError(f"{needs}, and a whole night has {whole / HOUR:.3g} for it. Raise gpu_hours.")
        if needed >= (left := self._left()):
            raise OverBudgetError(f"{needs}, and tonight has {max(left, 0) / HOUR:.3g} left.")

    def watch(self, plan: StageJob, folder: JobFolder, seconds: float) -> None:
        if not (devices := self._devices(plan)):
            return
        job = self._job or self._begin_job(plan, folder, devices)
        self._ledger.charge(job.entry, seconds - job.seconds)
        job.seconds, job.entry.seen_at = seconds, time.time()
        if plan.stage == "train":
            _time_steps(job)
        if time.monotonic() - self._written_at >= WRITE_SECONDS:
            if plan.stage == "train" and self._limit < math.inf:
                self._set_deadline(job)
            self._ledger.write(self._file)
            self._written_at = time.monotonic()

    def _set_deadline(self, job: _Watched) -> None:
        """A time rather than a request, so that the job keeps to it even if this flow is killed."""
        stopping = SAFETY * (max(job.expected.step, job.measured.step) + job.expected.last_save)
        when = time.time() + self._left() / job.entry.devices - stopping
        job.folder.pause_at(when, f"tonight's {self._limit / HOUR:g} GPU-hours are nearly used")

    def _left(self) -> float:
        has_monitored = MONITOR in self._ledger.nights.get(self._night, {})
        return self._limit - self._ledger.spent(self._night) - (0 if has_monitored else self._monitor_cost())

    def _monitor_cost(self) -> float:
        """The scheduled evaluation always runs, so training leaves it what it took the night before."""
        nights = self._ledger.nights
        earlier = [night for night in nights if night < self._night]
        return nights[max(earlier)].get(MONITOR, 0) if earlier else 0

    def _devices(self, plan: StageJob) -> int:
        """Without GPUs, each process that would hold one counts as one, so that a budget can be rehearsed."""
        if self._recipe.cluster.gpus_per_node:
            return plan.resources.gpus
        return {"train": self._recipe.trainer_ranks, "evaluate": 1}.get(plan.stage, 0)

    def _expected(self, plan: StageJob) -> Pace:
        if plan.stage == "train" and "train" not in self._ledger.paces:
            writing = SAVE_SIZE * _bytes_in(plan.fields["checkpoint"]) / SAVE_BYTES_PER_SECOND
            return Pace(last_save=writing + SHUTDOWN_SECONDS)
        return self._ledger.paces.get(plan.stage, Pace())

    def _begin_job(self, plan: StageJob, folder: JobFolder, devices: int) -> _Watched:
        account = MONITOR if self._monitoring else plan.stage
        entry = OpenJob(night=self._night, account=account, devices=devices, seen_at=time.time())
        self._ledger.open_jobs[folder.path] = entry
        self._job = _Watched(plan, folder, entry, folder.journal.size, self._expected(plan))
        self._written_at = -math.inf
        return self._job

    def _end_job(self, well: bool) -> None:
        job, self._job = self._job, None
        if job:
            del self._ledger.open_jobs[job.folder.path]
            if well and job.plan.stage != "train":
                self._ledger.paces[job.plan.stage] = Pace(least=job.seconds)
            elif well and job.last_step_at:
                job.measured.last_save = job.seconds - job.last_step_at
                self._ledger.paces["train"] = job.measured
        self._ledger.write(self._file)


def _time_steps(job: _Watched) -> None:
    entries, job.journal_offset = job.folder.journal.read_entries(job.journal_offset)
    if steps := [entry["metrics"].get("seconds/step", 0) for entry in entries if "metrics" in entry]:
        job.measured.least = job.measured.least or job.seconds
        job.measured.step = max(job.measured.step, *steps)
        job.last_step_at = job.seconds


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
