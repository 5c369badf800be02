"""Carry-over learns what synchronous rollouts do."""

from statistics import fmean

import pytest

from tests.core.training.test_loop import rewarded_by
from tests.support.colours import coloured_squares
from tests.support.models import ragged_omni
from tests.support.rewards import keeps_to_the_colour
from tests.support.training import tiny_recipe, train_in_process

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

STEPS = 120


def train(folder, staleness, seed, shuffled=False):
    generation = {"engine": "megatron", "max_new_tokens": 32, "max_staleness": staleness}
    keys = {"steps": STEPS, "seed": seed, "prompts_per_step": 8, "group_size": 8, "optimizer": {"lr": 1e-3}}
    keys |= {"checkpoints": {"every": STEPS}}
    recipe = tiny_recipe(ragged_omni(), rewarded_by(keeps_to_the_colour), generation, **keys)
    history = train_in_process(recipe, coloured_squares(shuffled), folder / f"{staleness}-{seed}").history
    first, last = (fmean(it["reward"] for it in part) for part in (history[:5], history[-5:]))
    carried = fmean(it.get("carried_over_share", 0) for it in history)
    lengths = [f"{it['completion_length']:.1f} of {it['longest_completion']}" for it in history[:: STEPS - 1]]
    curve = [round(fmean(it["reward"] for it in history[end - 5 : end]), 3) for end in (5, 40, 80, STEPS)]
    print(f"staleness {staleness}, seed {seed}: {curve}, {carried:.0%} stale, {lengths}")
    assert first < 0.6 and (carried > 0.3 or not staleness)
    return last


def test_a_task_with_ragged_answers_is_learnt_as_well_with_staleness_1_as_with_0(tmp_path):
    fresh, stale = ([train(tmp_path, staleness, seed) for seed in (1, 2, 3)] for staleness in (0, 1))
    assert min(fresh + stale) > 0.8 and fmean(stale) > fmean(fresh) - 0.03


def test_it_is_not_learnt_with_the_images_shuffled(tmp_path):
    assert train(tmp_path, 1, 1, shuffled=True) < 0.65
