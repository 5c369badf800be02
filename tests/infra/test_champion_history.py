"""Which earlier scores the monitor holds a champion to, on a real MLflow server."""

import secrets

from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.results.manifest import Manifest
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.mlflow import champion_history, registry
from omnigrpo.infra.mlflow.run import tracked_run
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs
from tests.support.scores import scored


def test_a_score_is_held_only_to_one_of_the_same_engine_grader_and_prompts(mlflow, tmp_path, monkeypatch):
    def result(*overrides):
        inputs = Inputs.resolve(load_recipe("smoke", ["generation.engine=vllm", *overrides]))
        job = keys.evaluate_job(inputs, keys.Weights("/export", "content"))
        return Result(tmp_path, Manifest.of(job.stage, job.inputs, summary, {}))

    def has_reference(*overrides):
        return bool(champion_history.references(name, version, result(*overrides), ["val"]))

    summary = {"prompt_form": "first"}
    Evaluation({"val": scored([1, 0])}).save(tmp_path)
    with tracked_run("tests", "run", {}, print) as run:
        version = registry.register(name := secrets.token_hex(4), "/model", name, name, run.id, {})
        champion_history.keep_as_reference(run, name, version, result())
    assert has_reference("generation.engine=megatron", "evaluate.engine=vllm")
    assert not has_reference("evaluate.engine=megatron")
    for part, is_comparable in (
        ("sampler_identity", True),
        ("grader_identity", False),
        ("prompt_version", False),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(keys, part, lambda *_: 1)
            assert has_reference() == is_comparable
    summary["prompt_form"] = "second"
    assert not has_reference()
