"""Runs jobs on a Ray cluster through its Jobs API."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient
from tenacity import retry_if_exception_type

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.code_fingerprint import CODE_VARIABLE, code_fingerprint
from omnigrpo.infra.host.environment import NO_TELEMETRY
from omnigrpo.infra.host.home import home, lock_file
from omnigrpo.infra.host.secrets import redacted, secret
from omnigrpo.infra.jobs.runtime import UNFINISHED, JobError, JobRequest, Status, with_retries

# This logger announces the end of every log stream.
logging.getLogger("ray.dashboard.modules.job.sdk").setLevel(logging.WARNING)

CANCEL_SECONDS = 15
REQUEST_SECONDS = 60
START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"  # Ray fails a job that has been pending for 15 minutes


class _OutageError(OSError):
    """A 5xx or a 429, from the dashboard or from a proxy before it."""

    def __init__(self, status: int, text: str):
        super().__init__(f"It answers with status {status}: {text.strip()}")
        self.status = status


class _Client(JobSubmissionClient):
    """Ray's client with a timeout, which tells outages from refusals and notices if our cluster dies."""

    is_running: Callable[[], bool] | None = None
    variables: Mapping[str, str]  # of every job

    @with_retries
    def submit_once(self, id: str, entrypoint: str, gpus: int) -> None:
        try:
            self.submit_job(
                submission_id=id,
                entrypoint=entrypoint,
                entrypoint_num_gpus=gpus or None,
                metadata={"gpus": str(gpus)},  # Ray does not report `entrypoint_num_gpus`
                runtime_env={"env_vars": dict(self.variables)},
            )
        except (_OutageError, RuntimeError) as error:
            if "already exists" not in str(error):  # else our first try arrived, or somebody was quicker
                raise

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        if self.is_running and not self.is_running():
            raise JobError("The job's Ray cluster has died.")
        answer = super()._do_request(method, endpoint, **{"timeout": REQUEST_SECONDS, **options})
        if answer.status_code >= 500 or answer.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            raise _OutageError(answer.status_code, answer.text)
        return answer


class RayJobs:
    def __init__(
        self,
        address: str,
        token: str | None = None,
        wait_seconds: float = math.inf,
        is_running: Callable[[], bool] | None = None,
    ):
        """Connect with `token` or RAY_AUTH_TOKEN. `is_running` is given for a cluster that we started."""
        self._wait_seconds, self._is_ours = wait_seconds, is_running is not None
        token, shown = token or secret("RAY_AUTH_TOKEN"), redacted(address)
        # Only an outage is waited out: a wrong address is refused at once.
        connect = with_retries(_Client).retry_with(retry=retry_if_exception_type(_OutageError))
        try:
            self._client = connect(address, headers={"Authorization": f"Bearer {token}"} if token else None)
        except AuthenticationError:
            raise UserError(
                f"Ray at {shown} wants a token. Set RAY_AUTH_TOKEN to the cluster's, "
                "or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot reach Ray at {shown}: {redacted(str(error))} Give its dashboard's address: http://HEAD:8265."
            ) from None
        self._client.is_running, self._client.variables = is_running, self._variables()

    def provenance(self) -> dict[str, str]:
        return {}

    def submit(self, request: JobRequest) -> "RayJob":
        job, exists = self._latest(request.key)
        if not exists:
            self._client.submit_once(job.id, _command(request), request.gpus)
        return job

    def attach(self, key: str) -> "RayJob | None":
        job, exists = self._latest(key)
        return job if exists else None

    def _variables(self) -> dict[str, str]:
        """Return the jobs' variables. Ray shows them to all its users, so they hold no credentials."""
        code = {} if self._is_ours else {CODE_VARIABLE: code_fingerprint()}
        return {**NO_TELEMETRY, "OMNIGRPO_HOME": str(home()), **code}

    def _latest(self, key: str) -> tuple["RayJob", bool]:
        """Return the first numbered attempt that has not ended, and whether it was already submitted."""
        for attempt in itertools.count(1):
            job = RayJob(self._client, f"{key}-{attempt}", self._wait_seconds)
            try:
                if job.status() in UNFINISHED:
                    break
            except RuntimeError as error:
                if "status code 404" not in str(error):
                    raise
                return job, False
        return job, True


class RayJob:
    def __init__(self, client: JobSubmissionClient, id: str, wait_seconds: float):
        self.id = id
        self._wait_seconds, self._created = wait_seconds, time.monotonic()
        self._client = client
        self._ended = self._was_pending = False
        self._streamed: list[str] = []
        self._characters_read = 0
        self._stream: threading.Thread | None = None

    @with_retries
    def status(self) -> Status:
        job = self._client.get_job_info(self.id)
        if self._was_pending and job.error_type == START_TIMEOUT and _gpus(job):
            job = self._queue_again(job)
        status = cast(Status, job.status.value.lower())
        if status == "pending" and self._stop_marker(job).exists():
            status = "stopped"
        elif status == "pending" and _gpus(job) and time.monotonic() - self._created > self._wait_seconds:
            self.cancel()
            raise UserError(
                f"After {self._wait_seconds:.0f} s, Ray has found no node for {self.id}, which needs "
                f"{_gpus(job)} GPUs on one. See `ray status` for what is free, "
                "or raise cluster.wait_seconds."
            )
        self._ended, self._was_pending = status not in UNFINISHED, status == "pending"
        return status

    def read_log(self) -> str:
        if self._ended:
            # The stream lags, and may have broken.
            text = self._whole_log()[self._characters_read :]
        else:
            if self._stream is None:
                tail = self._tail(self.id, self._streamed)
                self._stream = threading.Thread(target=asyncio.run, args=[tail], daemon=True)
                self._stream.start()
            text = "".join(self._streamed.pop(0) for _ in range(len(self._streamed)))
        self._characters_read += len(text)
        return text

    def cancel(self) -> None:
        self._stop()
        deadline = time.monotonic() + CANCEL_SECONDS
        while self.status() in UNFINISHED and time.monotonic() < deadline:
            time.sleep(0.2)

    @with_retries
    def _stop(self) -> None:
        self._was_pending = False  # so that it is not queued again
        self._client.stop_job(self.id)
        if (job := self._client.get_job_info(self.id)).status.value == "PENDING" and _gpus(job):
            self._stop_marker(job).touch()

    def _queue_again(self, job: Any) -> Any:
        """Submit the next attempt, so that `wait_seconds` ends the wait for GPUs, and not Ray's own limit."""
        key, _, attempt = self.id.rpartition("-")
        self._client.submit_once(next_id := f"{key}-{int(attempt) + 1}", job.entrypoint, _gpus(job))
        self.id, self._stream, self._streamed, self._characters_read = next_id, None, [], 0
        return self._client.get_job_info(self.id)

    def _stop_marker(self, job: Any) -> Path:
        """Return the file that marks a pending job as stopped. Ray stops it only once it has its GPUs."""
        return lock_file(f"stopped-{self.id}-{job.start_time}")

    @with_retries
    def _whole_log(self) -> str:
        # Where a job never started, or its node died, only the message says why.
        job = self._client.get_job_info(self.id)
        log = ""
        try:
            with contextlib.suppress(RuntimeError):
                log = self._client.get_job_logs(self.id)
        except _OutageError as error:
            if error.status != HTTPStatus.INTERNAL_SERVER_ERROR:  # which is Ray's answer for a dead node
                raise
        return log if job.driver_exit_code is not None else f"{log}{job.message}\n"

    async def _tail(self, id: str, streamed: list[str]) -> None:
        with contextlib.suppress(Exception):
            async for text in self._client.tail_job_logs(id):
                streamed.append(text)


def _gpus(job: Any) -> int:
    return int((job.metadata or {}).get("gpus", 0))


def _command(request: JobRequest) -> str:
    # Ray would limit the program to one thread, as it reserves no CPU.
    threads = os.environ.get("OMP_NUM_THREADS")
    env = shlex.join(["env", f"OMP_NUM_THREADS={threads}"] if threads else ["env", "-u", "OMP_NUM_THREADS"])
    python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'  # ours, where the node has it
    return f"{env} {python} {shlex.join(['-m', request.module, str(request.folder)])}"
