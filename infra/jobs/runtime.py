"""Defines `Runtime`, the interface through which a task submits, follows and cancels a job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

type Status = Literal["pending", "running", "succeeded", "failed", "stopped"]

UNFINISHED: tuple[Status, ...] = ("pending", "running")


class JobError(Exception):
    """A job ended with no result. The message holds the cause, and where the log is."""


class JobStoppedError(JobError):
    """Somebody stopped the job, so it is not retried."""


class JobPausedError(JobError):
    """The job was asked to pause, saved its work and ended. Submitting it again resumes it."""


@dataclass(frozen=True)
class Resources:
    """The nodes and GPUs that a stage needs. A runtime that starts a cluster for it asks for these."""

    nodes: int = 1
    gpus_per_node: int = 0

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class JobRequest:
    key: str
    module: str  # run as `python -m MODULE FOLDER`
    folder: Path
    gpus: int = 0  # for the program itself; its actors reserve their own
    resources: Resources = Resources()


class Job(Protocol):
    id: str

    def status(self) -> Status: ...

    def read_log(self) -> str:
        """Return the output since the last call. Once the job has ended, that is all the rest."""

    def cancel(self) -> None:
        """Stop the job, and wait a bounded time for that."""


class Runtime(Protocol):
    def provenance(self) -> dict[str, str]:
        """Return the `image` and `image_digest` that jobs run in, where there is an image."""

    def submit(self, request: JobRequest) -> Job:
        """Submit a job, or return the unfinished one that has the same key."""

    def attach(self, key: str) -> Job | None:
        """Return the unfinished job with this key, whoever submitted it."""


with_retries = retry(
    retry=retry_if_exception_type(OSError), stop=stop_after_delay(60), wait=wait_fixed(2), reraise=True
)
