"""Ctrl-C during a training's job, on a real Ray."""

import signal

import pytest

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.cli.output import guard
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.tasks.stages.job_monitor import SAVING, JobCallbacks, saving_at_ctrl_c
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.runner import open_runner
from tests.support.scripted_training import HELD_STEP, CountingSpec

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture
def interrupted(ray_cluster, tmp_path, monkeypatch, capsys):
    """Train, pressing Ctrl-C so often at the held step. Returns what the terminal showed."""

    def train(presses):
        def press(progress):
            looks.extend([progress] * (progress.done == HELD_STEP))
            if progress.done == HELD_STEP and 1 < len(looks) <= presses + 1:
                signal.raise_signal(signal.SIGINT)
            elif len(looks) > presses + 1:  # the save outlasts a poll, so that its notice is due
                (tmp_path / "slow-save").unlink(missing_ok=True)

        def command():
            with open_runner(ClusterSettings(runtime="ray", address=ray_cluster.jobs_url)) as runner:
                runner.build(job, "train", JobCallbacks(progress=press))

        looks = []
        assert guard(command, as_json=False) == 128 + signal.SIGINT
        assert not job.slot.folder.exists()
        return capsys.readouterr().err

    monkeypatch.delenv("RAY_ADDRESS")
    (tmp_path / "hold").touch()
    (tmp_path / "slow-save").touch()
    recipe = load_recipe(None, ["train.steps=6"])
    folders = {"control": tmp_path, "save": tmp_path / "save", "checkpoints": tmp_path / "checkpoints"}
    fields = {"recipe": recipe, **folders}
    job = StageJob(
        "train",
        {"test": str(tmp_path)},
        "tests.support.scripted_training",
        CountingSpec,
        fields,
        history=tmp_path,
    )
    handlers = [signal.signal(number, signal.default_int_handler) for number in SIGNALS]
    yield train
    for number, handler in zip(SIGNALS, handlers, strict=True):
        signal.signal(number, handler)


def test_the_first_ctrl_c_saves_the_step(interrupted):
    shown = interrupted(presses=1)
    assert SAVING in shown and f"Training is saved at step {HELD_STEP}." in shown


def test_the_second_stops_at_once_and_names_the_last_save(interrupted):
    shown = interrupted(presses=2)
    assert SAVING in shown and "Training is saved at step 2." in shown


def test_a_step_that_ended_since_the_last_poll_is_saved_too(tmp_path):
    job = StageJob("train", {}, "", CountingSpec, {"recipe": load_recipe(None)}, history=tmp_path)
    (folder := JobFolder(tmp_path / "job")).continue_journal(tmp_path / "journal")
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with saving_at_ctrl_c(job, folder, JobCallbacks(), print) as callbacks:
            callbacks.running(folder, 0)
            folder.journal.progress(1)
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert folder.pause_reason() == "Ctrl-C was pressed"
