import json

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.saves import VALIDATION_SCORE, Progress, Saves


def commit_each(folder, scores, **keys):
    saves, progress = Saves(folder, TrainSettings(**keys)), Progress()
    for score in scores:
        progress = progress.after(8, {} if score is None else {VALIDATION_SCORE: score})
        saves.begin(progress.step).mkdir()
        saves.commit(progress)
    return saves, progress


def saved_steps(folder):
    return sorted(int(path.name[-6:]) for path in folder.iterdir())


def test_the_best_validated_saves_are_kept_beside_the_two_newest(tmp_path):
    keys = {"checkpoints": {"keep_best": 2}, "validation": {"every": 1}}
    saves, progress = commit_each(tmp_path, [0.5, 0.9, 0.5, None, 0.2, 0.1, 0.3], **keys)
    assert saves.best_steps(progress) == [2, 3]
    assert saved_steps(tmp_path) == [2, 3, 6, 7]


def test_a_shorter_run_leaves_a_longer_ones_saves_alone(tmp_path):
    commit_each(tmp_path, [None] * 6)
    commit_each(tmp_path, [None] * 3, steps=3)
    assert saved_steps(tmp_path) == [2, 3, 5, 6]


def test_a_save_of_a_newer_format_is_refused_rather_than_trained_over(tmp_path):
    saves, _ = commit_each(tmp_path, [None])
    (saves.path(1) / "progress.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="newer omnigrpo"):
        saves.newest()
