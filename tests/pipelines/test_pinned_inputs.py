"""A job uses exactly the inputs that its key was made from, or refuses."""

import json
import shutil
import sys

import pytest

from omnigrpo.core.data import prepare as library
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.pipelines import prepare, publish
from omnigrpo.pipelines.harness import run_job
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs
from tests.support import data as sets
from tests.support.models import OMNI, converted, hub_folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a program as a stage's job in this process, and return how it ended."""

    def as_job(job, program):
        folder = JobFolder(tmp_path / "job")
        folder.write_spec(job.spec(out=folder.out, work=folder.work, **job.fields))
        monkeypatch.setattr(sys, "argv", ["job", str(folder.path)])
        try:
            run_job(program, job.spec)
        except SystemExit as ending:
            assert ending.code == 2
        return folder.read_outcome()

    monkeypatch.setattr(prepare.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(prepare, "_ray_map", lambda: map)
    return as_job


def edit_config(folder):
    config = next(folder.rglob("config.json"))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"edited": True}))


@pytest.mark.parametrize("when", ["before the job", "while it reads"])
def test_a_table_that_is_edited_after_the_start_is_refused(when, run, tmp_path, monkeypatch):
    def edit_and_read(*arguments):
        sets.own_json_lines(tmp_path / "data", sets.facts(13))
        return original(*arguments)

    original = library._open_sources
    source = sets.own_json_lines(tmp_path / "data", sets.facts(12))
    job = keys.prepare_job(Inputs.resolve(sets.recipe_for(source)))
    assert run(job, prepare.prepare).summary["kept"] == 12
    monkeypatch.setattr(library, "_open_sources", edit_and_read)
    if when == "before the job":
        sets.own_json_lines(tmp_path / "data", sets.facts(13))
        monkeypatch.setattr(library, "prepare", None)
    assert "The data has changed since this run started" in run(job, prepare.prepare).refusal
    assert not (tmp_path / "job/work").exists()


def test_objects_that_reach_a_bucket_after_the_start_are_refused(bucket, run, tmp_path):
    import boto3

    def upload(rows):
        sets.own_json_lines(folder := tmp_path / "data", sets.facts(rows))
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            boto3.client("s3").upload_file(str(file), bucket, f"data/{file.relative_to(folder)}")

    upload(6)
    job = keys.prepare_job(Inputs.resolve(sets.recipe_for(f"s3://{bucket}/data")))
    assert run(job, prepare.prepare).summary["kept"] == 6
    upload(7)
    assert "The data has changed" in run(job, prepare.prepare).refusal


@pytest.mark.parametrize("stage", ["convert", "export", "evaluate", "publish"])
def test_a_model_that_is_edited_before_or_during_a_job_is_refused(stage, run, tmp_path):
    original = converted(OMNI).folder if stage == "export" else hub_folder(OMNI)
    model = shutil.copytree(original, tmp_path / "model")
    inputs = Inputs.resolve(load_recipe("smoke", [f"model.source={model}"]))
    recipe, weights = inputs.recipe, keys.Weights.of_source(inputs.model)
    job = {
        "convert": lambda: keys.convert_job(recipe, inputs.model),
        "export": lambda: keys.export_job(recipe, model, inputs.model.identity, inputs.model.pin),
        "evaluate": lambda: keys.evaluate_job(inputs, weights),
        "publish": lambda: keys.publish_job(recipe, weights, "card", None),
    }[stage]()
    assert run(job, lambda *_: {}).summary == {}
    assert "has changed since this run started" in run(job, lambda *_: edit_config(model) or {}).refusal
    assert "has changed since this run started" in run(job, lambda *_: pytest.fail("it started")).refusal


def test_a_model_that_is_edited_while_it_is_hashed_is_not_published(tmp_path, journal):
    model = shutil.copytree(hub_folder(OMNI), tmp_path / "model")
    inputs = Inputs.resolve(load_recipe("smoke", [f"model.source={model}", f"publish.uri={tmp_path}/out"]))
    job = keys.publish_job(inputs.recipe, keys.Weights.of_source(inputs.model), "card", None)
    edit_config(model)
    with pytest.raises(UserError, match="has changed"):
        publish.main(job.spec(out=tmp_path, work=tmp_path, **job.fields), journal)
    assert not (tmp_path / "out").exists()
