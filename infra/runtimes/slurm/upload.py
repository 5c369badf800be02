"""Runs an upload to S3 on the flow's own host, for clusters whose nodes are offline. It needs no Ray."""

import os
import subprocess
import sys

from omnigrpo.infra.host.environment import job_settings
from omnigrpo.infra.host.processes import LogTail, end_child, start_child
from omnigrpo.infra.host.secrets import job_secrets
from omnigrpo.infra.jobs.runtime import JobRequest, Status


class HostUploadJob:
    """A job that ends with the flow. That is safe: a model is published only once its manifest is."""

    def __init__(self, request: JobRequest):
        self._log = LogTail(request.folder / "log")
        self._cancelled = False
        with self._log.file.open("w") as log:
            self._process = start_child(
                [sys.executable, "-P", "-u", "-m", request.module, str(request.folder)],
                env={**os.environ, **job_settings(), **job_secrets()},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.id = str(self._process.pid)

    def status(self) -> Status:
        if (code := self._process.poll()) is None:
            return "running"
        return "succeeded" if code == 0 else "stopped" if self._cancelled else "failed"

    def read_log(self) -> str:
        return self._log.read()

    def cancel(self) -> None:
        self._cancelled = True
        end_child(self._process)
