import json

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.rollouts.buffer import BufferState
from omnigrpo.core.training.checkpointing import CARRY_OVER_FORMAT_VERSION, Saves, TrainingState


def commit_each(folder, scores, patience=1, **keys):
    saves, state = Saves(folder, TrainSettings(watchdog={"patience": patience}, **keys)), TrainingState()
    for score in scores:
        state = state.after(BufferState(8), {} if score is None else {"validation/accuracy": score})
        saves.begin(state.step).mkdir()
        saves.commit(state)
    return saves, state


def saved_steps(folder):
    return sorted(int(path.name[-6:]) for path in folder.iterdir())


def test_the_best_validated_saves_are_kept_beside_the_two_newest(tmp_path):
    keys = {"checkpoints": {"keep_best": 2}, "validation": {"every": 1}}
    saves, state = commit_each(tmp_path, [0.5, 0.9, 0.5, None, 0.2, 0.1, 0.3], **keys)
    assert saves.best_steps(state) == [2, 3]
    assert saved_steps(tmp_path) == [2, 3, 6, 7]


@pytest.mark.parametrize("steps", range(6, 18))
def test_few_saves_are_kept_but_one_is_older_than_anything_the_watchdog_may_reject(steps, tmp_path):
    saves, _ = commit_each(tmp_path, [None] * steps, patience=5)
    assert len(saved_steps(tmp_path)) <= 4
    assert steps - 10 < int(saves.fall_back(steps - 5, steps).name[-6:]) == saved_steps(tmp_path)[-1]


def test_a_shorter_run_leaves_a_longer_ones_saves_alone(tmp_path):
    commit_each(tmp_path, [None] * 6)
    commit_each(tmp_path, [None] * 3, steps=3)
    assert saved_steps(tmp_path) == [2, 3, 5, 6]


def test_the_buffers_state_is_saved_in_the_first_format(tmp_path):
    saves, _ = commit_each(tmp_path, [0.5])
    saved = json.loads((saves.path(1) / "progress.json").read_bytes())
    assert saved == {"format_version": 1, "rows_drawn": 8, "history": [{"validation/accuracy": 0.5}]}


def test_a_save_of_a_newer_format_is_refused_rather_than_trained_over(tmp_path):
    saves, _ = commit_each(tmp_path, [None])
    (saves.path(1) / "progress.json").write_text(
        json.dumps({"format_version": CARRY_OVER_FORMAT_VERSION + 1})
    )
    (saves.path(1) / "checksums.json").unlink()
    with pytest.raises(UserError, match="newer omnigrpo"):
        saves.newest()
