"""Every parallel layout must give the numbers of one process."""

import pickle

import numpy as np
import pytest

from tests.support.layouts import alone, assert_same_training, run
from tests.support.models import OMNI, SMOLVLM, converted, recorded_groups
from tests.support.rank_programs import count_encoded_images
from tests.support.ranks import LAYOUTS, on_ranks


def test_the_compared_metrics_move_from_step_to_step():
    first, _, last = alone(OMNI)["metrics"]
    assert abs(first["loss"] - last["loss"]) > 0.01
    assert abs(first["grad_norm"] - last["grad_norm"]) > 0.01
    assert not np.array_equal(alone(OMNI)["own_tower"], alone(OMNI, 1)["own_tower"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unshared_prompts_train_as_one_process_does(layout):
    ranks, parallel = LAYOUTS[layout]
    results = run(OMNI, ranks, parallel=parallel, share_prompts=False, row_tokens=128)
    assert_same_training(results, alone(OMNI))


@pytest.mark.parametrize(
    ("model", "ranks", "keys"),
    [
        (OMNI, 8, {"parallel": {"tp": 2, "pp": 2, "cp": 2, "ep": 2}, "recompute": True, "row_tokens": 64}),
        (OMNI, 8, {"parallel": {"tp": 2, "ep": 4}}),
        (SMOLVLM, 4, {"parallel": {"cp": 2, "pp": 2}, "recompute": True}),
    ],
)
def test_mixed_layouts_train_as_one_process_does(model, ranks, keys):
    assert_same_training(run(model, ranks, **keys), alone(model))


@pytest.mark.parametrize("parallel", [{}, {"ep": 2}, {"tp": 2}, {"cp": 2}], ids=str)
def test_a_rank_with_no_image_still_ends_the_step(parallel):
    one_image_and_text = recorded_groups(OMNI)[:2]
    expected = run(OMNI, 1, groups=one_image_and_text)[0]
    assert_same_training(run(OMNI, 2, groups=one_image_and_text, parallel=parallel), expected)


@pytest.mark.parametrize("freeze", [["language_model", "router"], ["tower", "projector"]], ids=str)
def test_a_pipeline_trains_with_parts_frozen(freeze):
    keys = {"freeze": freeze, "recompute": True}
    assert_same_training(run(OMNI, 4, parallel={"pp": 2, "tp": 2}, **keys), run(OMNI, 1, **keys)[0])


@pytest.mark.parametrize(
    ("saved_in", "resumed_in"),
    [("one", "one"), ("one", "ep2"), ("dp2", "tp2-pp2"), ("tp2-cp2-ep4", "one"), ("ep2", "tp8-ep8")],
)
def test_a_run_resumed_in_any_layout_goes_on_as_an_unbroken_one(saved_in, resumed_in, tmp_path):
    layouts = LAYOUTS | {"one": (1, {})}
    ranks, parallel = layouts[saved_in]
    run(OMNI, ranks, (1, 2), parallel=parallel, save_to=tmp_path)
    ranks, parallel = layouts[resumed_in]
    resumed = run(OMNI, ranks, (3, 4, 5), parallel=parallel, resume_from=tmp_path)
    assert_same_training(resumed, alone(OMNI, 5), skip=2)


def test_a_bf16_run_resumes_bit_for_bit(tmp_path):
    run(OMNI, 2, (1, 2), precision="bf16", save_to=tmp_path)
    resumed = run(OMNI, 2, (3, 4, 5), precision="bf16", resume_from=tmp_path)[0]
    unbroken = run(OMNI, 2, range(1, 6), precision="bf16")[0]
    assert [m["grad_norm"] for m in resumed["metrics"]] == [m["grad_norm"] for m in unbroken["metrics"][2:]]
    assert all(np.array_equal(resumed["weights"][name], w) for name, w in unbroken["weights"].items())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 8), ({"share_prompts": False}, 24), ({"freeze": ["tower"]}, 4)],
    ids=["once-a-step", "once-a-completion", "once-when-frozen"],
)
def test_how_often_four_images_are_encoded_in_two_steps_across_four_ranks(keys, expected):
    groups, layout = pickle.dumps(recorded_groups(OMNI)), {"parallel": {"tp": 2, "cp": 2}}
    assert sum(on_ranks(4, count_encoded_images, converted(OMNI).folder, groups, **layout | keys)) == expected
