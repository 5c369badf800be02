"""Enforces a night's GPU-hours: checks them before each job, charges each job, and pauses training."""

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
from omnigrpo.infra.jobs.specs import TRAINING_STAGES
from omnigrpo.infra.storage.nights import nights_folder
from omnigrpo.infra.storage.state_file import StateFile
from omnigrpo.tasks.stages.keys import StageJob

NIGHTS_KEPT = 366
HOUR = 3600
MONITOR = "monitor"  # the account of the scheduled evaluation; other jobs are charged by stage
WRITE_SECONDS = 2  # between writes of the usage, so the most that a killed flow can lose
SAFETY = 1.5  # a factor on the time that stopping is expected to take
# Estimates until a save has been timed. A checkpoint has bf16 weights, and six times that of optimizer state.
SAVE_SIZE, SAVE_BYTES_PER_SECOND, SHUTDOWN_SECONDS = 7, 500e6, 15


class JobTimings(BaseModel):
    """How long a stage takes, in seconds, as measured on its last successful job."""

    least: float = 0  # the whole job; for training, until its first step was done
    step: float = 0  # the longest step
    last_save: float = 0  # from the last step until the devices were free


class OpenJob(BaseModel):
    night: str
    account: str
    devices: int
    seen_at: float  # charged up to this time


class GpuUsage(StateFile):
    """The GPU time that a recipe's nightly runs have used, as stored in ledger.json."""

    nights: dict[str, dict[str, float]] = {}  # noqa: RUF012 (GPU-seconds, by night and then by account)
    open_jobs: dict[Path, OpenJob] = {}  # noqa: RUF012
    recipe: str = ""  # the digest of the recipe on which `paces` were measured
    paces: dict[str, JobTimings] = {}  # noqa: RUF012

    def spent(self, night: str) -> float:
        return sum(self.nights.get(night, {}).values())

    def charge(self, job: OpenJob, seconds: float) -> None:
        accounts = self.nights.setdefault(job.night, {})
        accounts[job.account] = accounts.get(job.account, 0) + job.devices * seconds
        for night in sorted(self.nights)[:-NIGHTS_KEPT]:
            del self.nights[night]

    def settle(self, tonight: str) -> None:
        """Charge jobs that outlived a killed flow, up to the last time that they wrote a file."""
        for folder, job in list(self.open_jobs.items()):
            if (last := _last_written(JobFolder(folder))) > job.seen_at:
                self.charge(job, last - job.seen_at)
                job.seen_at = last
            if job.night != tonight:
                del self.open_jobs[folder]


def _last_written(folder: JobFolder) -> float:
    times = [0.0]
    for path in (*folder.path.glob("*"), *folder.journal.folder.glob("*")):
        with contextlib.suppress(FileNotFoundError):  # the job may still be running
            times.append(path.stat().st_mtime)
    return max(times)


class OverBudgetError(JobPausedError):
    """A job was not started, as it would not fit in what is left of the night."""


@dataclass
class _RunningJob:
    job: StageJob
    folder: JobFolder
    entry: OpenJob
    journal_offset: int
    expected: JobTimings
    measured: JobTimings = field(default_factory=JobTimings)
    seconds: float = 0
    last_step_at: float = 0


class Budget:
    """One night's GPU-hours. Enter it inside `take_turn`, and give its `check` and `watch` to a session."""

    def __init__(self, recipe: Recipe, night: str, gpu_hours: float | None, monitoring: bool = False):
        self._recipe, self._night, self._monitoring = recipe, night, monitoring
        self._limit = gpu_hours * HOUR if gpu_hours else math.inf
        self._file = nights_folder(recipe.name) / "ledger.json"
        self._running: _RunningJob | None = None
        self._written_at = -math.inf

    def __enter__(self) -> Self:
        self._usage = GpuUsage.read(self._file)
        self._usage.settle(self._night)
        if self._usage.recipe != (recipe := digest(self._recipe.model_dump(mode="json"))):
            self._usage.recipe, self._usage.paces = recipe, {}
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._end_job(succeeded=error is None or isinstance(error, JobPausedError))

    @property
    def used_hours(self) -> float:
        return self._usage.spent(self._night) / HOUR

    def check(self, job: StageJob) -> None:
        """Refuse a job that does not fit. Only training can pause, so any other job must fit whole."""
        # The previous job succeeded unless this is its retry.
        self._end_job(succeeded=bool(self._running and self._running.job.key != job.key))
        if self._monitoring or not (devices := self._devices(job)):
            return
        timings = self._expected(job)
        needed = devices * (timings.least + SAFETY * timings.last_save)
        needs = f"The {job.stage} job needs at least {needed / HOUR:.3g} GPU-hours"
        if needed > (whole := self._limit - self._monitor_cost()):
            raise UserError(f"{needs}, and a whole night has {whole / HOUR:.3g} for it. Raise gpu_hours.")
        if needed >= (left := self._left()):
            raise OverBudgetError(f"{needs}, and tonight has {max(left, 0) / HOUR:.3g} left.")

    def watch(self, job: StageJob, folder: JobFolder, seconds: float) -> None:
        if not (devices := self._devices(job)):
            return
        running = self._running or self._begin_job(job, folder, devices)
        self._usage.charge(running.entry, seconds - running.seconds)
        running.seconds, running.entry.seen_at = seconds, time.time()
        if job.stage in TRAINING_STAGES:
            _time_steps(running)
        if time.monotonic() - self._written_at >= WRITE_SECONDS:
            if job.stage in TRAINING_STAGES and self._limit < math.inf:
                self._set_deadline(running)
            self._usage.write(self._file)
            self._written_at = time.monotonic()

    def _set_deadline(self, running: _RunningJob) -> None:
        """Tell the job when to pause. Unlike a request, a deadline holds even if this flow is killed."""
        stopping = SAFETY * (max(running.expected.step, running.measured.step) + running.expected.last_save)
        when = time.time() + self._left() / running.entry.devices - stopping
        running.folder.pause_at(when, f"tonight's {self._limit / HOUR:g} GPU-hours are nearly used")

    def _left(self) -> float:
        has_monitored = MONITOR in self._usage.nights.get(self._night, {})
        return self._limit - self._usage.spent(self._night) - (0 if has_monitored else self._monitor_cost())

    def _monitor_cost(self) -> float:
        """Return the GPU-seconds to reserve for the scheduled evaluation: what it took the night before."""
        nights = self._usage.nights
        earlier = [night for night in nights if night < self._night]
        return nights[max(earlier)].get(MONITOR, 0) if earlier else 0

    def _devices(self, job: StageJob) -> int:
        """Count a job's GPUs. On CPUs each rank counts as one, so that a budget can be tried out."""
        if self._recipe.cluster.gpus_per_node:
            return job.resources.gpus
        return self._recipe.trainer_ranks if job.stage in TRAINING_STAGES else int(job.stage == "evaluate")

    def _expected(self, job: StageJob) -> JobTimings:
        if job.stage in TRAINING_STAGES and job.stage not in self._usage.paces:
            writing = SAVE_SIZE * _bytes_in(job.fields["checkpoint"]) / SAVE_BYTES_PER_SECOND
            return JobTimings(last_save=writing + SHUTDOWN_SECONDS)
        return self._usage.paces.get(job.stage, JobTimings())

    def _begin_job(self, job: StageJob, folder: JobFolder, devices: int) -> _RunningJob:
        account = MONITOR if self._monitoring else job.stage
        entry = OpenJob(night=self._night, account=account, devices=devices, seen_at=time.time())
        self._usage.open_jobs[folder.path] = entry
        self._running = _RunningJob(job, folder, entry, folder.journal.size, self._expected(job))
        self._written_at = -math.inf
        return self._running

    def _end_job(self, succeeded: bool) -> None:
        running, self._running = self._running, None
        if running:
            del self._usage.open_jobs[running.folder.path]
            if succeeded and running.job.stage not in TRAINING_STAGES:
                self._usage.paces[running.job.stage] = JobTimings(least=running.seconds)
            elif succeeded and running.last_step_at:
                running.measured.last_save = running.seconds - running.last_step_at
                self._usage.paces[running.job.stage] = running.measured
        self._usage.write(self._file)


def _time_steps(running: _RunningJob) -> None:
    entries, running.journal_offset = running.folder.journal.read_entries(running.journal_offset)
    if steps := [entry["metrics"].get("seconds/step", 0) for entry in entries if "metrics" in entry]:
        running.measured.least = running.measured.least or running.seconds
        running.measured.step = max(running.measured.step, *steps)
        running.last_step_at = running.seconds


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
