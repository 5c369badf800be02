"""A private Ray cluster on this machine: loopback only, behind a token."""

import os
import tempfile
from pathlib import Path

from omnigrpo.infra.environment import LOOPBACK_ONLY
from omnigrpo.infra.secrets import new_token
from omnigrpo.infra.services.service import PYTHON, Launch, Service, keeper_of, release

# An idle cluster should leave the cores to training.
FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


class LocalRay:
    """Creating one starts the cluster without waiting for it."""

    def __init__(self) -> None:
        self.token = os.environ.get("RAY_AUTH_TOKEN") or new_token()
        # Ray's sockets live in here, and a socket's path may not pass 107 bytes: TMPDIR could be too long.
        self._folder = Path(tempfile.mkdtemp(prefix="omnigrpo-", dir="/tmp"))
        self._service = Service("Ray", self._folder, self._launch)
        self.jobs_url = self._service.url

    def wait(self) -> str:
        """Block until it is up, and return the address that `ray.init` takes."""
        address_file = self._folder / "address"
        self._service.wait_until(address_file.exists)
        return address_file.read_text()

    def stop(self) -> None:
        release(self._service)

    def is_running(self) -> bool:
        return keeper_of(self._folder).find() is not None

    def _launch(self, port: int) -> Launch:
        environment = {
            **LOOPBACK_ONLY,
            **FRUGAL,
            "RAY_ADDRESS": "auto",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, workers get an empty environment
            "RAY_TMPDIR": str(self._folder),
        }
        command = [*PYTHON, "-m", "omnigrpo.infra.services.ray_head", str(self._folder), str(port)]
        return Launch(command, environment, grace_seconds=0, scratch=self._folder)
