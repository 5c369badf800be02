"""The whole loop, with real rollouts from vLLM."""

from statistics import fmean, median

import pytest

from omnigrpo.core.training.guards import training_notes
from tests.support.colours import coloured_squares
from tests.support.models import OMNI, examples
from tests.support.rewards import names_the_colour, only_with_an_image, takes_a_while
from tests.support.training import ListSink, tiny_recipe, train_in_process

QWENS = "random:tiny-qwen3-vl", "random:tiny-qwen3.5"


def rewarded_by(function):
    return {"answer_format": "bare", "weights": {f"{function.__module__}:{function.__name__}": 1}}


@pytest.mark.parametrize("shuffled", [False, True], ids=["own-images", "shuffled-images"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "fp32") for name in (OMNI, *QWENS)),
        *(pytest.param(name, "bf16", marks=pytest.mark.gpu) for name in QWENS),
    ],
)
def test_reward_rises_only_when_the_image_tells_the_answer(name, precision, shuffled, tmp_path):
    recipe = tiny_recipe(
        name,
        precision=precision,
        rewards=rewarded_by(names_the_colour),
        generation={"max_new_tokens": 1, "engine": "vllm" if name == OMNI else "megatron"},
        steps=20,
        prompts_per_step=8,
        group_size=8,
        checkpoints={"every": 20},
    )
    rewards = [m["reward"] for m in train_in_process(recipe, coloured_squares(shuffled), tmp_path).history]
    print(f"reward: first step {rewards[0]:.2f}, last five {fmean(rewards[-5:]):.2f}")
    assert rewards[0] < 0.65
    assert fmean(rewards[-5:]) < 0.65 if shuffled else fmean(rewards[-5:]) > 0.85


def test_a_bf16_run_resumed_in_the_middle_has_the_tmpe_of_an_unbroken_one(tmp_path):
    def tmpes(folder, steps):
        keys = {"precision": "bf16", "prompts_per_step": 4, "optimizer": {"lr": 3e-4}}
        recipe = tiny_recipe(steps=steps, generation={"max_new_tokens": 16}, **keys)
        return [m["tmpe"] for m in train_in_process(recipe, examples(OMNI), tmp_path / folder).history]

    tmpes("resumed", 12)
    resumed = tmpes("resumed", 25)
    print(f"bf16 TMPE: first {resumed[0]:.3f}, after the resume {resumed[12]:.3f}, worst {max(resumed):.3f}")
    # Rounding flips this random router's near ties, which sets the usual level and now and then a peak.
    assert len(resumed) == 25 and resumed == tmpes("unbroken", 25)
    assert median(resumed) < 1.1 and resumed[12] < median(resumed) + 0.1


def test_dynamic_sampling_replaces_groups_whose_rewards_agree(tmp_path):
    rows = [examples(OMNI)[0], *[examples(OMNI)[1]] * 3]  # one row in four can teach
    sink, recipe = ListSink(), tiny_recipe(rewards=rewarded_by(only_with_an_image), sampling_rounds=8)
    state = train_in_process(recipe, rows, tmp_path, sink=sink)
    assert state.buffer.rows_drawn in (6, 8)
    assert [sample.id for sample in sink.samples[1]] == ["wide", "wide"]


def test_a_run_that_could_learn_nothing_says_so(tmp_path):
    state = train_in_process(
        tiny_recipe(rewards=rewarded_by(only_with_an_image)), examples(OMNI)[1:2], tmp_path
    )
    assert "nothing was learnt" in training_notes(state.history)[0]


def test_a_step_logs_its_metrics_and_validation_comes_on_time(tmp_path):
    recipe = tiny_recipe(steps=3, validation={"every": 2, "rows": 2})
    history = train_in_process(recipe, examples(OMNI), tmp_path, {"held": examples(OMNI)}).history
    assert ["validation/held/accuracy" in metrics for metrics in history] == [False, True, False]
    phases = {f"seconds/{phase}" for phase in ("prompts", "generate", "reward", "train", "refit", "step")}
    others = {"reward", "accuracy", "loss", "grad_norm", "tmpe", "completion_length", "prompt_length"}
    assert phases | others <= set(history[0])


def test_a_wait_for_the_last_grades_counts_as_a_wait_of_the_devices(tmp_path):
    (step,) = train_in_process(
        tiny_recipe(rewards=rewarded_by(takes_a_while)), examples(OMNI), tmp_path
    ).history
    waited = step["gpu_wait_share"] * step["seconds/step"]
    assert 0.5 < step["seconds/reward"] < waited < step["seconds/step"] - step["seconds/updates"]
