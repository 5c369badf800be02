"""The names that the first release's docs, recipes and deployed files use. They must survive every move."""

import inspect
import subprocess
import sys

import pytest

from omnigrpo.core.data.example import Example

FLOWS = {
    "run": ["recipe"],
    "monitor": ["recipe"],
    "convert": ["recipe"],
    "prepare": ["recipe"],
    "train": ["recipe"],
    "export": ["recipe", "checkpoint"],
    "evaluate": ["recipe", "model", "against"],
    "publish": ["recipe", "model"],
}
PROGRAMS = {
    "core.benchmarks": "--set",
    "core.cards": "--out",
    "infra.ray_node": "omnigrpo.infra.ray_node",
    "infra.worker": "--pool",
}


@pytest.mark.parametrize(("name", "parameters"), FLOWS.items())
def test_a_flow_keeps_its_name_and_takes_the_same_arguments(name, parameters):
    from omnigrpo.flows import grpo

    flow = getattr(grpo, name)
    assert flow.name == f"omnigrpo-{name}"
    assert list(inspect.signature(flow.fn).bind(*parameters).arguments) == parameters


def test_what_a_reward_and_a_script_import():
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.core.rewards.examples import letter_share
    from omnigrpo.core.rewards.extract import final_answer

    assert load_recipe("quickstart", ["train.steps=5"]).train.steps == 5
    assert final_answer("So <answer>3</answer>") == "3"
    assert letter_share("ab??", Example("row", "?", "3")) == 0.5


@pytest.mark.parametrize(("module", "shown"), PROGRAMS.items())
def test_a_module_runs_as_a_program(module, shown):
    command = [sys.executable, "-m", f"omnigrpo.{module}", "--help"]
    assert shown in subprocess.run(command, capture_output=True, text=True, check=True).stdout
