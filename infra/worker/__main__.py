"""Wraps `prefect worker start`, with its options, so that the worker's runs end before it does.

Told to stop, Prefect's worker kills its runs outright, which would leave their jobs on the cluster.
"""

import contextlib
import signal
import subprocess
import sys
import time

import psutil

from omnigrpo.infra.host.processes import signal_and_wait
from omnigrpo.infra.services.service import PYTHON

START = (*PYTHON, "-m", "prefect", "worker", "start", "--type=process", "--install-policy=never")
STOPS = (signal.SIGINT, signal.SIGTERM)
REPORT_SECONDS = 5  # for the worker to tell Prefect that its runs ended, or they stay "Running"


def main() -> int:
    # Prefect's worker stops by interrupting itself, and a script's `&` would have it ignore that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker = subprocess.Popen([*START, *sys.argv[1:]])
    for number in STOPS:
        signal.signal(number, lambda *_: _stop(worker.pid))
    return worker.wait()


def _stop(worker_pid: int) -> None:
    for number in STOPS:  # a second signal would cut a run's cleanup short
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(worker_pid)
        while runs := worker.children():  # it may start another meanwhile
            signal_and_wait(runs, signal.SIGTERM, timeout=None)
            time.sleep(REPORT_SECONDS)
        worker.terminate()


if __name__ == "__main__":
    sys.exit(main())
