import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import watch
from omnigrpo.flows.nightly import skipping_rows_if_diverged, tonights_recipe
from omnigrpo.infra.storage.nights import use_rows


@pytest.fixture
def recipe(mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    return load_recipe("smoke", ["name=never-promoted", "train.first_row=5"])


def test_with_no_champion_a_night_is_the_recipe_on_the_next_rows(recipe):
    assert tonights_recipe(recipe) == recipe
    use_rows(recipe.name, up_to=21)
    assert tonights_recipe(recipe) == load_recipe("smoke", ["name=never-promoted", "train.first_row=21"])


def test_a_failed_night_is_resumed_unless_the_watchdog_stopped_it(recipe, tmp_path):
    with pytest.raises(UserError), skipping_rows_if_diverged(recipe):
        raise UserError("The cluster has no free GPUs.")
    assert tonights_recipe(recipe) == recipe
    with pytest.raises(UserError, match="loss is nan"), skipping_rows_if_diverged(recipe):
        watch(TrainingState(history=({"loss": float("nan")},)), Saves(tmp_path, recipe.train))
    assert tonights_recipe(recipe).train.first_row == 5 + 4 * 4
