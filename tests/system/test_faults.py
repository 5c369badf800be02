"""A real training on two ranks, through fault after fault, beside an unbroken one."""

import shutil
import signal
import time

import pytest

from tests.support.disks import small_disk
from tests.support.link import Link
from tests.support.processes import alive, eventually
from tests.support.real_runs import RealRun, weights_of
from tests.support.servers import running_prefect, steps_told, variables_for

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

STEPS = 28
SETTINGS = [f"train.steps={STEPS}", "train.checkpoints.every=2"]


def test_training_ends_with_the_weights_of_an_unbroken_run(mlflow, tmp_path, request):
    with (
        running_prefect() as prefect,
        Link(mlflow.tracking_uri) as link,
        small_disk(tmp_path / "broken/training", megabytes=256) as disk,
    ):
        unbroken, broken = (
            RealRun(tmp_path / name, name, SETTINGS, mlflow, variables_for(prefect, link.url))
            for name in ("unbroken", "broken")
        )
        request.addfinalizer(broken.stop)
        request.addfinalizer(unbroken.stop)

        broken.start("train")
        train_through_an_outage(broken, link)
        kill_and_resume(broken, "engine", until_step=9)
        press_ctrl_c(broken)

        for stage in ("convert", "prepare"):
            shutil.copytree(broken.home / "results" / stage, unbroken.home / "results" / stage)
        unbroken.start("train")
        flip_bits(largest_file(broken.home / "results/prepare"))
        broken.start("train")
        broken.await_step(12)
        kill_and_resume(broken, "trainer", until_step=16)
        fill_the_disk(broken, disk)
        assert "is damaged. Making it again" in broken.command.stderr

        *_, sound, damaged = broken.saves
        flip_bits(largest_file(damaged))
        summary = broken.complete("train")
        assert summary["resumed_from"] == int(sound.name.removeprefix("step-"))
        broken.assert_told_once(STEPS)
        note("resumed past a damaged save")

        assert weights_of(summary["folder"]) == weights_of(unbroken.summary()["folder"])
        assert broken.curve("train/loss") == unbroken.curve("train/loss")


def note(text):
    print(time.strftime("%T"), text, flush=True)


def train_through_an_outage(run, link):
    run.await_step(1)
    link.cut()
    run.await_step(7)
    assert 7 not in steps_told(run.mlflow, run.name)
    link.mend()
    note("trained through an outage of MLflow")


def press_ctrl_c(run):
    processes = run.processes()
    run.command.process.send_signal(signal.SIGINT)
    assert (run.command.finish().code, alive(processes)) == (128 + signal.SIGINT, []), run.command.stderr
    assert run.mlflow_run.info.status == "KILLED"
    assert steps_told(run.mlflow, run.name)[:7] == list(range(1, 8))
    assert f"Training is saved at step {steps_told(run.mlflow, run.name)[-1]}." in run.command.stderr
    note("stopped by Ctrl-C")


def kill_and_resume(run, role, until_step):
    [job] = run.jobs()
    run.kill(run.find(role)[-1], in_save=True)
    eventually(lambda: not alive([job]))
    run.await_step(until_step)
    note(f"resumed after the {role} was killed in a save")


def fill_the_disk(run, disk):
    with (disk / "other").open("wb", buffering=0) as other:
        while run.command.process.poll() is None:  # old saves are removed, which makes room again
            try:
                other.write(bytes(1 << 20))
            except OSError:
                time.sleep(0.05)
    assert run.command.finish().code == 1, run.command.stderr
    assert "No space left on device" in run.command.stderr
    assert run.mlflow_run.info.status == "FAILED"
    assert not list(run.home.glob("results/train/[!.]*"))
    (disk / "other").unlink()
    note("failed on a full disk")


def largest_file(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip_bits(file):
    """In several places, since a file has padding, where damage does no harm."""
    content = bytearray(file.read_bytes())
    for place in range(len(content) // 4, len(content) // 2, 1009):
        content[place] ^= 1
    file.write_bytes(content)
