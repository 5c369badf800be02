import os
import time

import pytest
from filelock import FileLock

from omnigrpo.core.checkpoints.checkpoint import OPTIMIZER_FOLDER
from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import Manifest, describe, digest, write_manifest
from omnigrpo.core.results.slot import Slot
from omnigrpo.core.training.checkpointing import Saves
from omnigrpo.infra.jobs.runtime import JobError, JobPausedError
from omnigrpo.infra.storage.in_use_locks import hold, holding
from omnigrpo.infra.storage.retention import DAY_SECONDS, clean, training_to
from tests.support.command import omnigrpo
from tests.support.data import write


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    return tmp_path


def stored(home, place, name="", stage=None):
    folder = write(home / place / digest(name) / "weights", "12345").parent
    write_manifest(folder, describe(folder, stage or place.rpartition("/")[2], {"name": name}, {}))
    return folder


def training(home, name, ending=None, needs=()):
    history = home / "training" / digest(name)
    save = Saves(history / "checkpoints", Recipe().train).path(4)
    try:
        with training_to(4, history, needs):
            write(save / "weights", "12345")
            write(save / OPTIMIZER_FOLDER / "moments", "1234567")
            if ending:
                raise ending
    except JobError:
        pass
    return history


def days_pass(home, days):
    for path in home.rglob("*"):
        then = min(path.lstat().st_mtime, time.time()) - days * DAY_SECONDS
        os.utime(path, (then, then), follow_symlinks=False)


def files(home):
    return {path for path in home.rglob("*") if path.is_file() and path.parent.name != "locks"}


def test_only_old_things_that_can_be_made_again_go_and_a_dry_run_only_lists_them(home):
    old = [stored(home, place) for place in ("results/train", "fetched", "mirrors")]
    old += [training(home, "done"), write(home / "logs/train-1.log", "log")]
    stored(home, "models/nightly", stage="model")
    stored(home, "results/published-here", stage="model")
    for place in (
        "lineage/abc/seen.txt",
        "servers/mlflow/mlflow.db",
        "tracking/spool",
        "results/train/mine/file",
    ):
        write(home / place, "kept")
    manifest = (old[0] / "manifest.json").read_bytes()
    days_pass(home, 15)
    stored(home, "results/train", "new")
    before = files(home)

    listed = omnigrpo(home, "clean", "--dry-run", "--json").json
    assert files(home) == before
    cleaning = clean(Recipe())
    assert set(cleaning.removed) == set(old)
    assert (listed["removed"], listed["bytes"]) == (list(map(str, cleaning.removed)), cleaning.bytes)
    [kept] = files(home) - before
    assert Manifest.parse(kept.read_bytes(), kept) == Manifest.parse(manifest, kept)
    assert before - files(home) == {file for file in before if any(file.is_relative_to(it) for it in old)}
    assert not clean(Recipe()).removed


def test_age_counts_from_the_last_use_and_what_is_held_stays(home):
    reused, held, unused = (stored(home, "results/prepare", name) for name in "abc")
    days_pass(home, 15)
    with holding():
        hold(reused / "weights")
    assert list(clean(Recipe(), dry_run=True).removed) == sorted([held, unused])
    with holding():
        hold(held)
        cleaning = clean(Recipe(retention={"days": 0}))
    assert (set(cleaning.removed), cleaning.kept) == ({reused, unused}, {held: "a run is using it"})


def test_optimizer_state_goes_early_from_finished_runs_alone(home):
    done, crashed = training(home, "done"), training(home, "crashed", JobError)
    assert not clean(Recipe()).removed
    days_pass(home, 3)
    assert clean(Recipe()).bytes > 0
    assert [file.name for file in files(done)] == ["weights"]
    assert "moments" in {file.name for file in files(crashed)}
    days_pass(home, 12)
    assert set(clean(Recipe()).removed) == {done, crashed}


def test_a_paused_run_keeps_its_saves_and_inputs_until_it_has_finished(home):
    data = stored(home, "results/prepare")
    paused = training(home, "paused", JobPausedError, [data])
    training(home, "paused", JobError, [data])  # the next night crashed
    with training_to(2, paused, []):  # and a shorter run of the same training ended well
        pass
    days_pass(home, 400)
    assert clean(Recipe()).kept == dict.fromkeys([data, paused], "a paused run needs it")
    assert {"weights", "moments"} <= {file.name for file in files(paused)}
    training(home, "paused")
    days_pass(home, 15)
    assert set(clean(Recipe()).removed) == {data, paused}


def test_a_paused_run_that_the_watchdog_stops_later_goes_like_any_failed_run(home):
    history = training(home, "unsound", JobPausedError)
    with pytest.raises(WatchdogError):
        training(home, "unsound", WatchdogError)
    days_pass(home, 3)
    assert not clean(Recipe()).removed
    days_pass(home, 12)
    assert list(clean(Recipe()).removed) == [history]


def test_a_job_that_outlives_its_flow_keeps_what_it_reads(home):
    model, data = stored(home, "results/export"), stored(home, "results/prepare")
    job = Slot(home / "results/evaluate" / digest(1), digest(1)).staging
    write(job / "spec.json", f'{{"source": "{model}"}}')
    history = training(home, "running", JobError, [data])
    with FileLock(history / "checkpoints" / "lock"):
        assert not clean(Recipe(retention={"days": 0})).removed
    days_pass(home, 15)
    assert set(clean(Recipe()).removed) == {model, data, job, history}


def test_a_link_to_a_larger_disk_is_cleared_through_and_a_linked_result_is_not(home, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    (home / "results").symlink_to(disk)
    held, free, theirs = (
        stored(home, "results/train"),
        stored(home, "results/export"),
        stored(disk, "a/b/train"),
    )
    (disk / "train" / digest("link")).symlink_to(theirs)
    with holding():
        hold(held.resolve())
        assert list(clean(Recipe(retention={"days": 0})).removed) == [free]
    assert (theirs / "weights").exists()
