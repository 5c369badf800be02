"""Faults in a real flow process, with real servers and jobs. tests/system does this to real training."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.command import Command
from tests.support.processes import alive, descendants, eventually
from tests.support.servers import running_prefect, runs_of, steps_told, variables_for

SCRIPTED_FLOW = (sys.executable, "-m", "tests.support.scripted_flow")


@pytest.fixture(scope="module")
def prefect(session_home):
    with running_prefect() as api:
        yield api


@pytest.fixture
def flows(prefect, mlflow, ray_cluster, tmp_path, request):
    flows = Flows(request.node.name[:40].replace("[", "-"), tmp_path, prefect, mlflow, ray_cluster)
    yield flows
    (tmp_path / "hold").unlink(missing_ok=True)
    for command in flows.commands:
        command.process.kill()


class Flows:
    def __init__(self, name, control, prefect, mlflow, cluster):
        self.name, self.control, self.prefect, self.mlflow = name, control, prefect, mlflow
        self.existing_cluster = {"RAY_ADDRESS": cluster.jobs_url, "RAY_AUTH_TOKEN": cluster.token}
        self.commands = []

    def start(self, steps=6, own_cluster=False):
        variables = variables_for(self.prefect, self.mlflow.tracking_uri)
        variables |= {} if own_cluster else self.existing_cluster
        arguments = (self.control / "home", self.name, self.control, steps)
        self.commands.append(Command(*arguments, program=SCRIPTED_FLOW, **variables))
        return self.commands[-1]

    def start_and_hold(self, **options):
        (self.control / "hold").touch()
        command = self.start(**options)
        command.watch(until=lambda: steps_told(self.mlflow, self.name) == [1, 2, 3])
        assert command.process.poll() is None, command.finish().stderr
        return command

    @property
    def jobs(self):
        return [int(pid) for pid in (self.control / "jobs").read_text().split()]

    @property
    def run(self):
        [only] = runs_of(self.mlflow, self.name)
        return only

    @property
    def flow_run(self):
        return f"/flow_runs/{self.run.data.tags['prefect.flow_run_id']}"

    def artifacts(self):
        query = {"artifacts": {"flow_run_id": {"any_": [self.run.data.tags["prefect.flow_run_id"]]}}}
        return {
            item["key"]: item["data"] for item in self.prefect.post("/artifacts/filter", json=query).json()
        }

    def assert_whole(self, steps):
        assert self.run.info.status == "FINISHED"
        assert steps_told(self.mlflow, self.name, "train/seconds") == list(range(1, steps + 1))


def test_the_job_of_a_killed_flow_is_taken_over_in_the_same_mlflow_run(flows):
    flows.start_and_hold().process.kill()
    killed = flows.flow_run
    command = flows.start()
    command.watch(until=lambda: flows.flow_run != killed and flows.artifacts().get("progress") == 50)
    (flows.control / "hold").unlink()
    assert command.finish().json == {"steps": 6, "resumed_from": 0}, command.stderr
    assert len(flows.jobs) == 1
    flows.assert_whole(6)

    shown, tags = flows.artifacts(), flows.run.data.tags
    assert f"/runs/{flows.run.info.run_id}" in shown["mlflow-run"]
    assert tags["prefect.flow_run_id"] in tags["mlflow.note.content"]
    assert shown["progress"] == 100
    assert "| train | built |" in shown["summary"] and "steps 6" in shown["summary"]


def test_the_retry_after_its_own_ray_was_killed_has_a_new_one(flows):
    command = flows.start_and_hold(own_cluster=True)
    processes = descendants(command.process.pid)
    [head] = [process for process in alive(processes) if process.name() == "gcs_server"]
    first_job = psutil.Process(flows.jobs[0])
    head.kill()
    eventually(lambda: not alive([first_job]))
    (flows.control / "hold").unlink()
    assert (command.finish().code, command.left_behind) == (0, []), command.stderr
    assert (command.json["resumed_from"], len(flows.jobs)) == (2, 2)
    flows.assert_whole(6)


def test_a_cancelled_an_interrupted_and_a_paused_flow_stop_their_job_and_are_continued(flows):
    def assert_stopped(command, code):
        assert command.finish().code == code, command.stderr
        eventually(lambda: not psutil.pid_exists(flows.jobs[-1]), seconds=10)
        assert flows.run.info.status == "KILLED"
        assert not list(flows.control.glob("home/results/train/[!.]*"))

    command = flows.start_and_hold()
    flows.prefect.post(f"{flows.flow_run}/set_state", json={"state": {"type": "CANCELLING"}})
    assert_stopped(command, 128 + signal.SIGTERM)
    assert flows.prefect.get(flows.flow_run).json()["state_type"] == "CANCELLED"

    command = flows.start()
    command.watch(until=lambda: len(flows.jobs) == 2 and flows.run.info.status == "RUNNING")
    os.kill(command.process.pid, signal.SIGINT)
    assert_stopped(command, 128 + signal.SIGINT)

    (flows.control / "pause").touch()
    assert_stopped(flows.start(), 1)
    assert "out of budget" in flows.run.data.tags["omnigrpo.ending"]

    for order in ("pause", "hold"):
        (flows.control / order).unlink()
    assert flows.start(steps=8).finish().json == {"steps": 8, "resumed_from": 2}
    flows.assert_whole(8)
