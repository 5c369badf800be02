"""The evaluate stage, when a reward or the engine fails."""

import re
import time
from contextlib import nullcontext

import pytest

from omnigrpo.core.data.prepare import prepare
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rewards.snapshot import take_snapshot
from omnigrpo.core.training.guards import StallError
from omnigrpo.infra.jobs.specs import EvaluateSpec
from omnigrpo.pipelines import evaluate
from tests.support import rewards
from tests.support.data import write
from tests.support.engines import unchanged_engine
from tests.support.models import OMNI, hub_folder


@pytest.fixture
def run(journal, tmp_path, monkeypatch):
    engine = unchanged_engine("megatron")  # closing one of its own would end the tests' process group
    monkeypatch.setattr(evaluate, "start_evaluator", lambda *_: nullcontext(engine))

    def main(*overrides, **fields):
        recipe = load_recipe("smoke", [f"model.source={hub_folder(OMNI)}", *overrides])
        prepare(recipe, data := tmp_path / "data")
        (out := tmp_path / "out").mkdir()
        spec = EvaluateSpec(recipe=recipe, data=data, out=out, work=tmp_path / "work", **fields)
        return evaluate.main(spec, journal)

    return main


def test_responses_that_could_not_be_graded_are_counted_in_a_note(run):
    summary = run(f"rewards.weights={{'{rewards.__file__}:crashes_on_odd_answers': 1}}")
    [note] = summary["notes"]
    assert 0 < int(re.search(r"crashed on (\d+) responses", note)[1]) < summary["n"]
    assert "ConnectionError: the judge is away (rewards.py, line" in note


def test_no_score_is_stored_if_a_reward_fails_on_every_response(run, tmp_path):
    with pytest.raises(UserError, match=r"(?s)every response to the held-out rows.*the judge is away"):
        run(f"rewards.weights={{'{rewards.__file__}:crashes': 1}}")
    assert not any((tmp_path / "out").iterdir())


def test_a_reward_that_is_edited_after_the_start_scores_as_it_did_then(run, tmp_path):
    name = f"{write(tmp_path / 'mine.py', 'def score(response, example): return 0')}:score"
    code = take_snapshot([name])
    write(tmp_path / "mine.py", "def score(response, example): return 1")
    assert run(f"rewards.accuracy={name}", reward_code=code)["accuracy"] == 0


def test_an_engine_that_hangs_ends_the_job(run, monkeypatch):
    monkeypatch.setattr(unchanged_engine("megatron"), "generate", lambda *_: time.sleep(60))
    with pytest.raises(StallError, match="since the start"):
        run("train.watchdog.stall_minutes=0.03")


def test_the_engine_that_is_started_and_reported_is_evaluations_own(run, monkeypatch):
    started, start = [], evaluate.start_evaluator
    monkeypatch.setattr(evaluate, "start_evaluator", lambda _, recipe: started.append(recipe) or start())
    summary = run("generation.engine=vllm", "evaluate.engine=megatron")
    assert summary["engine"] == started[0].generation.chosen_engine == "megatron"
