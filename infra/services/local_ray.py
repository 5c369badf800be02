"""Runs a private Ray cluster on this machine, on loopback only and behind a token."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from omnigrpo.infra.host.secrets import new_token, redacted
from omnigrpo.infra.jobs.runtime import JobError
from omnigrpo.infra.services.service import HOST, PYTHON, Launch, Service, release, supervisor_of


class LocalRay:
    """A cluster that starts in the background when this object is created.

    It offers `gpus`, or else those that are visible. A GPU that is named twice is offered twice.
    """

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        self._gpus = gpus
        self.token = os.environ.get("RAY_AUTH_TOKEN") or new_token()
        self._folder = Path(tempfile.mkdtemp(prefix="omnigrpo-"))
        self._service = Service("Ray", self._folder, self._launch)
        self.jobs_url = self._service.url

    def wait(self) -> str:
        """Block until the cluster is up, and return the address that `ray.init` takes."""
        address_file = self._folder / "address"
        try:
            self._service.wait_until(address_file.exists)
        except OSError as error:
            raise JobError(redacted(str(error))) from None
        return address_file.read_text()

    def stop(self) -> None:
        release(self._service)

    def is_running(self) -> bool:
        return supervisor_of(self._folder).find() is not None

    def _launch(self, port: int) -> Launch:
        command = [*PYTHON, "-m", "omnigrpo.infra.ray_node", f"--host={HOST}", f"--jobs-port={port}"]
        command += [f"--address-file={self._folder / 'address'}"]
        variables = {"RAY_AUTH_TOKEN": self.token}
        if self._gpus:
            command.append(f"--gpus={len(self._gpus)}")
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)
        return Launch(command, variables, scratch=self._folder)
