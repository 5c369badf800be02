"""The real loop, stopped in every way, against an unbroken run."""

import threading

import pytest

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.errors import UserError
from omnigrpo.core.rollouts.in_flight import row_at
from omnigrpo.core.training import checkpoint_trainer
from omnigrpo.core.training.checkpointing import Saves
from tests.support.models import OMNI, examples, same_bits
from tests.support.training import ListSink, tiny_recipe, train_in_process

STEPS = 4  # two epochs
OVERLAP = {"generation": {"colocated": False, "overlap": True}, "loss": {"importance_cap": 2}}


def run(folder, steps=STEPS, sink=None, should_pause=lambda: False, **keys):
    recipe = tiny_recipe(steps=steps, **keys)
    return train_in_process(recipe, examples(OMNI), folder, sink=sink, should_pause=should_pause)


def exported(folder, step):
    export(folder / f"step-{step:06}", folder / f"hf-{step}")
    return folder / f"hf-{step}"


def saved_steps(folder):
    return sorted(int(path.name[-6:]) for path in folder.glob("step-*"))


def trained_rows(sink):
    return [sample.id for samples in sink.samples.values() for sample in samples]


class KilledAtStep(ListSink):
    """A step is logged after its save is begun, and before that is approved."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def log_metrics(self, step, metrics):
        if step == self.step:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, sink = tmp_path_factory.mktemp("unbroken"), ListSink()
    run(folder, sink=sink, checkpoints={"every": 1, "background": False})
    return {"rows": trained_rows(sink), "first": exported(folder, 1), "last": exported(folder, STEPS)}


def test_a_run_paused_at_an_epochs_end_goes_on_as_an_unbroken_one(unbroken, tmp_path):
    first, second = ListSink(), ListSink()
    paused = run(tmp_path, sink=first, should_pause=lambda: len(first.metrics) == 1)
    assert paused.buffer.rows_drawn == len(examples(OMNI)) and saved_steps(tmp_path) == [2]
    run(tmp_path, sink=second)
    assert list(second.metrics) == [3, 4] and trained_rows(first) + trained_rows(second) == unbroken["rows"]
    assert same_bits(exported(tmp_path, STEPS), unbroken["last"])


def test_a_save_that_is_written_after_the_next_update_holds_its_own_step(unbroken, tmp_path, monkeypatch):
    updated = threading.Event()
    write = checkpoint_trainer.write_regions

    def write_late(*arguments):
        assert updated.wait(120), "the save held up training"
        return write(*arguments)

    def after_each_update():
        if Saves(tmp_path, None).begin(1).exists():
            updated.set()

    monkeypatch.setattr(checkpoint_trainer, "write_regions", write_late)
    run(tmp_path, steps=2, should_pause=after_each_update, checkpoints={"every": 1})
    assert same_bits(exported(tmp_path, 1), unbroken["first"])


def test_an_unfinished_or_damaged_save_is_passed_over_and_made_again(unbroken, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, sink=KilledAtStep(3), checkpoints={"every": 1})
    saves = Saves(tmp_path, tiny_recipe(steps=STEPS).train)
    assert saves.begin(3).exists() and saves.newest().step == 2
    with (saves.path(2) / "optimizer" / "__0_0.distcp").open("r+b") as file:
        file.seek(20_000)
        file.write(b"flipped")
    assert saves.newest().step == 1
    for file, field in (("optimizer/counters.json", '"updates": '), ("progress.json", '"rows_drawn": ')):
        intact = (saves.path(1) / file).read_text()
        (saves.path(1) / file).write_text(intact.replace(field, f"{field}7"))
        assert saves.newest().step == 0
        (saves.path(1) / file).write_text(intact)
    (saves.path(1) / "checksums.json").unlink()  # as in an older save
    assert saves.newest().step == 1
    run(tmp_path, checkpoints={"every": 1})
    assert saves.newest().step == STEPS and not list(tmp_path.glob("unfinished-*"))
    assert same_bits(exported(tmp_path, STEPS), unbroken["last"])


def test_rollouts_drawn_ahead_are_one_step_stale_and_a_kill_loses_none(unbroken, tmp_path):
    first, second = KilledAtStep(2), ListSink()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, sink=first, checkpoints={"every": 1}, **OVERLAP)
    history = run(tmp_path, sink=second, **OVERLAP).history
    assert trained_rows(first) + trained_rows(second) == unbroken["rows"]
    assert [metrics["stale_steps"] for metrics in history] == [0, 0, 1, 1]
    assert [metrics["tmpe"] > 1.001 for metrics in history] == [False, False, True, True]


def test_the_watchdog_stops_a_run_and_leaves_the_last_good_save_as_the_newest(tmp_path):
    # From the second step on, stale rollouts really do disagree with the trainer.
    keys = {"checkpoints": {"every": 1}, "watchdog": {"tmpe": 1.001, "patience": 3}}
    with pytest.raises(UserError, match=r"at step 4: TMPE has been .* good save is .*step-000001"):
        run(tmp_path, steps=6, **keys, **OVERLAP)
    assert saved_steps(tmp_path) == [1]


def test_a_later_run_can_begin_at_the_next_unseen_row(unbroken, tmp_path):
    run(tmp_path, steps=1, sink=(sink := ListSink()), first_row=2)
    assert trained_rows(sink) == unbroken["rows"][2:4]


def test_every_row_comes_once_an_epoch_in_a_new_order():
    first, second = ([row_at(index, 20, seed=1) for index in range(start, start + 20)] for start in (0, 20))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Saves(tmp_path, tiny_recipe().train).locked(), pytest.raises(UserError, match="Another run"):
        run(tmp_path)


def test_overlap_without_a_correction_is_refused():
    with pytest.raises(ValueError, match="importance_cap"):
        tiny_recipe(generation=OVERLAP["generation"])
