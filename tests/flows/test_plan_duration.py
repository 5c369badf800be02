"""What `plan` says of a training's time and data. tests/pipelines/test_train.py has it after a real run."""

import pytest

from omnigrpo.core.families.registry import family_of, random_config
from omnigrpo.core.hardware import GPUS
from omnigrpo.core.planning.step_time import Lengths, step_seconds
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.cli import checks
from tests.support.colours import squares
from tests.support.plans import CLEVR, as_shipped, without_probes  # noqa: F401

LORA = "omni-clevr-lora-1g", "omni-30b", "generation.max_new_tokens=2048"
ON_H200 = "cluster.gpu=H200 train.recompute=false train.prompts_per_step=32"
SLICE = (
    "omni-slice",
    "omni-slice",
    "train.prompts_per_step=8 train.group_size=16 generation.max_new_tokens=256",
)


@pytest.mark.parametrize(
    ("setup", "own", "lengths", "measured"),
    [
        (LORA, ON_H200, Lengths(358, 907, 2048), 60.6),
        (LORA, f"{ON_H200} generation.max_staleness=4", Lengths(358, 860, 2048), 38.9),
        (LORA, "cluster.gpu=H100", Lengths(358, 891, 2048), 50.8),
        (SLICE, "cluster.gpu=H200 train.recompute=false", Lengths(360, 256, 256), 1.72),
        (SLICE, "cluster.gpu=H100 train.recompute=false", Lengths(360, 256, 256), 1.80),
    ],
)
def test_a_step_is_within_30_percent_of_those_in_the_performance_page(setup, own, lengths, measured):
    name, model, overrides = setup
    recipe = load_recipe(name, [*overrides.split(), *own.split()])
    estimate = step_seconds(recipe, family_of(random_config(model)), lengths, GPUS[recipe.cluster.gpu])
    print(f"{name} with {own}: {estimate:.2f} s estimated, {measured} measured")
    assert estimate == pytest.approx(measured, rel=0.3)


def test_gpu_hours_are_the_steps_on_every_gpu_and_the_rows_a_share_of_the_data():
    found = as_shipped(CLEVR, "train.steps=1000 train.prompts_per_step=16")
    assert found["gpu_hours"] == pytest.approx(8 * 1000 * found["step_seconds"] / 3600, rel=1e-3)
    assert (found["rows_seen"], found["train_rows"], found["epochs"]) == (16_000, 70_000, 0.2286)


def test_carry_over_is_faster_and_takes_host_memory():
    waiting, carried = (
        as_shipped(LORA[0], f"cluster.gpu=H200 model.check_parity=false generation.max_staleness={n}")
        for n in (0, 3)
    )
    assert carried["step_seconds"] < waiting["step_seconds"] and carried["ok"]
    assert carried["host_memory_gib"] > waiting["host_memory_gib"] + 20


def test_a_local_tables_rows_are_counted_and_cpus_have_no_estimate_yet(tmp_path):
    overrides = [
        f"data.source={squares(tmp_path / 'rows', 50, 0)}",
        "train.steps=9",
        "train.prompts_per_step=10",
    ]
    found, text = checks.plan("smoke", [*overrides, "name=never-trained", "data.held_out_share=0.1"])[:2]
    assert (found["step_seconds"], found["gpu_hours"], found["train_rows"]) == (None, 0, 45)
    assert "It trains on 90 rows, which is 2.0 times the data's 45 or so." in text


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("cluster.gpu=A100", "fp8 needs a Hopper GPU or later"),
        ("cluster.gpu=H100", "does not fit in GPU memory"),
        ("generation.engine=vllm", "only the megatron engine samples in fp8"),
        ("cluster.gpu=H200", None),
    ],
)
def test_fp8_experts_need_hopper_and_room_for_their_copy(overrides, problem):
    found = as_shipped(LORA[0], f"generation.precision=fp8 {overrides}")
    assert problem in " ".join(found["problems"]) if problem else found["ok"]
