"""A real Prefect worker, whose one run needs a moment to clean up."""

import shlex
import sys

from tests.support.command import Command
from tests.support.processes import eventually

RUN = """
import pathlib, signal, sys, time

def clean_up(*_):
    time.sleep(2)
    pathlib.Path(sys.argv[1], "cleaned").touch()
    sys.exit(143)

signal.signal(signal.SIGTERM, clean_up)
pathlib.Path(sys.argv[1], "started").touch()
time.sleep(300)
"""


def schedule_a_run(prefect, pool, command):
    def create(path, **body):
        return prefect.post(path, json=body).raise_for_status().json()["id"]

    create("/work_pools/", name=pool, type="process")
    flow = create("/flows/", name="tidy")
    variables = {"command": shlex.join(command)}
    deployment = create(
        "/deployments/", name="tidy", flow_id=flow, work_pool_name=pool, job_variables=variables
    )
    return create(f"/deployments/{deployment}/create_flow_run")


def test_sigterm_lets_a_run_clean_up_before_the_worker_stops(prefect, tmp_path):
    (script := tmp_path / "run.py").write_text(RUN)
    run = schedule_a_run(prefect, "tidy", [sys.executable, str(script), str(tmp_path)])
    as_in_the_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    program = [*as_in_the_background, sys.executable, "-m", "omnigrpo.infra.worker"]
    url = str(prefect.base_url).rstrip("/")
    worker = Command(tmp_path, "--pool=tidy", program=program, PREFECT_API_URL=url)
    try:
        eventually((tmp_path / "started").exists)
        worker.watch(until=lambda: worker.started)
    finally:
        worker.process.terminate()
    worker.finish()
    assert (tmp_path / "cleaned").exists(), worker.stdout + worker.stderr
    assert prefect.get(f"/flow_runs/{run}").json()["state_name"] == "Crashed"
    assert worker.left_behind == []
