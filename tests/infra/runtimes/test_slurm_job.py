"""Held jobs, on stand-ins for `squeue` and `scontrol` that print what Slurm 22.05 does."""

import os
import sys

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.runtimes.slurm import job as slurm_job
from omnigrpo.infra.runtimes.slurm.job import SlurmJob

SQUEUE = """
import pathlib, re, sys
state, reason, priority = pathlib.Path(__file__).with_name("job").read_text().strip().split("|")
fields = {"i": "7", "T": state, "r": reason, "Q": priority, "P": "batch,spare", "Z": "/shared/job"}
print(re.sub("%(.)", lambda found: fields[found[1]], sys.argv[-1].removeprefix("--format=")))
"""
LAUNCH_FAILED = "PENDING|launch failed requeued held|0"


@pytest.fixture
def job(tmp_path, monkeypatch):
    release = f'echo "$@" >> {tmp_path}/calls; echo "PENDING|None|9" > {tmp_path}/job'
    for name, script in {
        "squeue": f"#!{sys.executable}{SQUEUE}",
        "scontrol": f"#!/bin/sh\n{release}",
    }.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm_job, "LONGEST_POLL_SECONDS", 0)
    return SlurmJob("key", "7", tmp_path / "slurm")


@pytest.fixture
def status_when(job, tmp_path):
    def status(listing):
        (tmp_path / "job").write_text(listing)
        return job.status()

    return status


def test_a_job_whose_launch_failed_is_released_a_few_times(status_when, tmp_path):
    for _ in range(3):
        assert [status_when(LAUNCH_FAILED), status_when("RUNNING|Prolog|9")] == ["pending", "running"]
    with pytest.raises(UserError, match="could not launch job 7 in 4 tries"):
        status_when(LAUNCH_FAILED)
    assert (tmp_path / "calls").read_text() == "release 7\n" * 3


@pytest.mark.parametrize(
    "listing",
    [
        "PENDING|BadConstraints|0",
        "PENDING|JobHoldMaxRequeue|0",
        "RESV_DEL_HOLD|Reservation night was deleted|0",
    ],
)
def test_a_hold_that_no_release_would_fix_is_refused_with_its_reason(status_when, listing):
    with pytest.raises(UserError, match=listing.split("|")[1]):
        status_when(listing)


def test_a_persons_hold_is_reported_and_never_released_and_a_long_one_is_refused(
    job, status_when, tmp_path, monkeypatch
):
    assert status_when("PENDING|JobHeldAdmin|0") == "pending"
    assert "is held (JobHeldAdmin)" in job.read_log()
    monkeypatch.setattr(slurm_job, "HOLD_SECONDS", 0)
    assert status_when("PENDING|Priority|9") == "pending"  # the queue itself has no limit
    with pytest.raises(UserError, match="JobHeldAdmin"):
        status_when("PENDING|JobHeldAdmin|0")
    assert not (tmp_path / "calls").exists()
