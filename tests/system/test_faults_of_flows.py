"""Faults in a real flow process, with real servers and jobs, on a stand-in for training."""

import os
import signal

import psutil
import pytest

from tests.support.processes import alive, descendants, eventually

pytestmark = pytest.mark.system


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
