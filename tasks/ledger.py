"""The GPU time that a recipe's nights have used, and how long its jobs take."""

import contextlib
from pathlib import Path

from pydantic import BaseModel

from omnigrpo.infra.job_folder import JobFolder
from omnigrpo.tasks.nights import Record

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


class Ledger(Record):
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
