"""The evaluate stage, when a reward or the engine fails."""

import time
from contextlib import nullcontext

import pytest

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.training.stalls import StallError
from omnigrpo.infra.specs import EvaluateSpec
from omnigrpo.pipelines import evaluate
from tests.support import rewards
from tests.support.engines import unchanged_engine
from tests.support.models import OMNI, hub_folder


@pytest.fixture
def run(journal, tmp_path, monkeypatch):
    engine = unchanged_engine("megatron")  # closing one of its own would end the tests' process group
    monkeypatch.setattr(evaluate, "start_evaluator", lambda *_: nullcontext(engine))

    def main(*overrides):
        recipe = load_recipe("smoke", [f"model.source={hub_folder(OMNI)}", *overrides])
        prepare(recipe, data := tmp_path / "data")
        (out := tmp_path / "out").mkdir()
        return evaluate.main(EvaluateSpec(recipe=recipe, data=data, out=out, work=tmp_path / "work"), journal)

    return main


def test_responses_that_could_not_be_graded_are_counted_in_a_note(run):
    summary = run(f"rewards.weights={{'{rewards.__file__}:crashes': 1}}")
    [note] = summary["notes"]
    assert f"crashed on {summary['n']} responses" in note


def test_an_engine_that_hangs_ends_the_job(run, monkeypatch):
    monkeypatch.setattr(unchanged_engine("megatron"), "generate", lambda *_: time.sleep(60))
    with pytest.raises(StallError, match="since the start"):
        run("train.watchdog.stall_minutes=0.03")


def test_the_engine_that_is_started_and_reported_is_evaluations_own(run, monkeypatch):
    started, start = [], evaluate.start_evaluator
    monkeypatch.setattr(evaluate, "start_evaluator", lambda _, recipe: started.append(recipe) or start())
    summary = run("generation.engine=vllm", "evaluate.engine=megatron")
    assert summary["engine"] == started[0].generation.chosen_engine == "megatron"
