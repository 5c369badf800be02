"""A Runtime on a Ray cluster's Jobs API."""

import asyncio
import contextlib
import itertools
import logging
import os
import shlex
import sys
import threading
import time
from typing import cast

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from omnigrpo.core.errors import UserError
from omnigrpo.infra.environment import NO_TELEMETRY
from omnigrpo.infra.home import home
from omnigrpo.infra.runtimes.runtime import UNFINISHED, JobRequest, Status

# It announces the end of every log stream.
logging.getLogger("ray.dashboard.modules.job.sdk").setLevel(logging.WARNING)

CANCEL_SECONDS = 15
# The job runs on without us, so a break in the network should not fail its task.
patiently = retry(
    retry=retry_if_exception_type(OSError), stop=stop_after_delay(60), wait=wait_fixed(2), reraise=True
)


class RayJobs:
    def __init__(self, address: str, token: str | None = None):
        """Without `token`, Ray reads RAY_AUTH_MODE and RAY_AUTH_TOKEN."""
        try:
            headers = {"Authorization": f"Bearer {token}"} if token else None
            self._client = JobSubmissionClient(address, headers=headers)
        except AuthenticationError:
            raise UserError(
                f"Ray at {address} wants a token. Set RAY_AUTH_TOKEN to the cluster's, "
                "or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot reach Ray at {address}: {error} Give its dashboard's address: http://HEAD:8265."
            ) from None

    def provenance(self) -> dict[str, str]:
        return {}

    def submit(self, request: JobRequest) -> "RayJob":
        job, exists = self._latest(request.key)
        if not exists:
            try:
                self._client.submit_job(
                    submission_id=job.id,
                    entrypoint=_command(request),
                    entrypoint_num_gpus=request.gpus or None,
                    runtime_env={"env_vars": {**NO_TELEMETRY, "OMNIGRPO_HOME": str(home())}},
                )
            except RuntimeError as error:
                if "already exists" not in str(error):  # else somebody was quicker, and it is their job
                    raise
        return job

    def attach(self, key: str) -> "RayJob | None":
        job, exists = self._latest(key)
        return job if exists else None

    def _latest(self, key: str) -> tuple["RayJob", bool]:
        """Attempts are numbered, and Ray takes each id once. This is the first that has not ended."""
        for attempt in itertools.count(1):
            job = RayJob(self._client, f"{key}-{attempt}")
            try:
                if job.status() in UNFINISHED:
                    break
            except RuntimeError as error:
                if "status code 404" not in str(error):
                    raise
                return job, False
        return job, True


class RayJob:
    def __init__(self, client: JobSubmissionClient, id: str):
        self.id = id
        self._client = client
        self._ended = False
        self._streamed: list[str] = []
        self._characters_read = 0
        self._stream: threading.Thread | None = None

    @patiently
    def status(self) -> Status:
        status = cast(Status, self._client.get_job_status(self.id).value.lower())
        self._ended = status not in UNFINISHED
        return status

    def read_log(self) -> str:
        if self._ended:
            # The stream lags, and may have broken.
            text = self._whole_log()[self._characters_read :]
        else:
            if self._stream is None:
                self._stream = threading.Thread(target=lambda: asyncio.run(self._tail()), daemon=True)
                self._stream.start()
            text = "".join(self._streamed.pop(0) for _ in range(len(self._streamed)))
        self._characters_read += len(text)
        return text

    def cancel(self) -> None:
        self._client.stop_job(self.id)
        deadline = time.monotonic() + CANCEL_SECONDS
        while self.status() in UNFINISHED and time.monotonic() < deadline:
            time.sleep(0.2)

    @patiently
    def _whole_log(self) -> str:
        # Where a job never started, or its node died, only the message says why.
        job = self._client.get_job_info(self.id)
        log = ""
        with contextlib.suppress(RuntimeError):
            log = self._client.get_job_logs(self.id)
        return log if job.driver_exit_code is not None else f"{log}{job.message}\n"

    async def _tail(self) -> None:
        with contextlib.suppress(Exception):
            async for text in self._client.tail_job_logs(self.id):
                self._streamed.append(text)


def _command(request: JobRequest) -> str:
    # Ray would limit the program to one thread, as it reserves no CPU.
    threads = os.environ.get("OMP_NUM_THREADS")
    env = shlex.join(["env", f"OMP_NUM_THREADS={threads}"] if threads else ["env", "-u", "OMP_NUM_THREADS"])
    python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'  # ours, where the node has it
    return f"{env} {python} {shlex.join(['-m', request.module, str(request.folder)])}"
