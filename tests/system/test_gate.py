"""Nights through the real flows, Prefect and MLflow, with scripted models. The tests go on from each other.

test_promotion.py does the same with models that really train.
"""

import json
import os
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect import context
from prefect.settings import PREFECT_API_URL, temporary_settings

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.results.manifest import read_manifest
from omnigrpo.core.rewards.formats import instruction
from omnigrpo.flows import grpo
from omnigrpo.flows.cli.models import rollback
from omnigrpo.infra.mlflow.champion_history import REFERENCE_TAG
from omnigrpo.infra.mlflow.client import mlflow_client
from omnigrpo.infra.services.servers import SERVERS
from omnigrpo.infra.services.service import release
from omnigrpo.infra.storage.retention import clean
from omnigrpo.tasks.decorators import drain_prefect
from omnigrpo.tasks.promotion import gate
from omnigrpo.tasks.promotion.gate import champion
from omnigrpo.tasks.stages import keys, runner
from omnigrpo.tasks.stages.summary import findings
from tests.support.data import facts, own_json_lines
from tests.support.http import proxy
from tests.support.scripted_models import ScriptedRuntime
from tests.support.webhook import receiving

pytestmark = pytest.mark.system

NAME, CHAMPION = "gated", "models:/gated@champion"


@pytest.fixture(scope="module")
def prefect_server(session_home):
    service = SERVERS["prefect"].join()
    try:
        SERVERS["prefect"].wait(service)
        with (
            temporary_settings({PREFECT_API_URL: f"{service.url}/api"}),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(context, "GLOBAL_SETTINGS_CONTEXT", context.get_settings_context())  # for threads
            yield
            drain_prefect()
    finally:
        release(service)


@pytest.fixture(scope="module")
def team(prefect_server, mlflow_server, tmp_path_factory):
    folder, runtime = tmp_path_factory.mktemp("team"), ScriptedRuntime()
    tables = {"first": facts(8), "second": facts(8, first=100), "val": facts(80, first=200)}
    tables["leaky"] = [*tables["val"], (1, "A new question on an image of the first night?", "1")]
    data = {name: own_json_lines(folder / name, rows) for name, rows in tables.items()}

    def recipe(skill=0, *overrides, source="random:tiny-smolvlm", train="first", val="val"):
        settings = [f"name={NAME}", f"model.source={source}", "model.context=512", f"train.seed={skill}"]
        settings += [f"data.source={data[train]}", f"data.held_out.val={data[val]}"]
        return load_recipe(None, [*settings, f"publish.uri={folder}/published", *overrides])

    with receiving() as hook, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNIGRPO_HOME", str(folder / "home"))
        patch.delenv("RAY_ADDRESS")
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
        patch.setenv("OMNIGRPO_WEBHOOK_URL", hook.url)
        patch.setattr(runner, "open_runtime", lambda cluster: nullcontext(runtime))
        yield SimpleNamespace(
            recipe=recipe, runtime=runtime, hook=hook, home=folder / "home", mlflow=mlflow_client()
        )


def events(team):
    told, team.hook.messages = team.hook.messages, []
    return [message["event"] for message in told]


def test_a_model_that_beats_the_base_is_promoted_once_with_its_lineage(team):
    first, again = grpo.run(team.recipe(50)), grpo.run(team.recipe(50))
    assert (first["decision"]["promoted"], first["decision"]["against"]) == (True, None)
    assert again["decision"] == first["decision"] | {"repeated": True}
    assert events(team) == ["promotion"]
    assert "It beats the base model on val: +30.0 points" in str(findings(first))
    run, version = team.mlflow.get_run(first["mlflow_run_id"]), team.mlflow.get_model_version(NAME, "1")
    assert run.data.metrics["gate/smallest_detectable_gain"] == first["decision"]["smallest_detectable_gain"]
    assert (list(version.aliases), version.tags["image_digest"]) == (["champion"], "sha256:abc")
    results = champion(NAME).lineage.runs[0].results
    for stage in ("convert", "prepare", "train"):
        assert run.data.tags[f"hash.{stage}"] == version.tags[f"hash.{stage}"] == results[stage]["content"]


def test_a_night_from_the_alias_pins_it_and_goes_on_from_its_lineage(team):
    second = grpo.run(team.recipe(75, "train.first_row=8", source=CHAMPION, train="second"))
    assert (second["decision"]["promoted"], second["decision"]["against"]) == (True, 1)
    assert team.mlflow.get_run(second["mlflow_run_id"]).data.params["model.source"] == f"models:/{NAME}/1"
    assert (champion(NAME).next_row, len(champion(NAME).lineage.runs)) == (16, 2)
    assert "It took 2 runs" in Path(second["published_uri"], "README.md").read_text()
    assert events(team) == ["promotion"]


def test_a_model_that_lacks_its_trainings_defaults_is_exported_before_it_is_published_again(team):
    team.runtime.jobs.clear()  # a scripted export, like one of the first release, has the base model's
    copied = grpo.publish(team.recipe(0, "name=copied", "rewards.answer_format=boxed"), CHAMPION)
    assert team.runtime.jobs == ["convert", "export", "publish"]
    card = Path(copied["published_uri"], "README.md").read_text()
    assert f"    {instruction(team.recipe().rewards)}\n" in card and "boxed" not in card


def test_an_unhealthy_run_is_registered_and_not_promoted(team, monkeypatch):
    monkeypatch.setattr(team.runtime, "health_problems", ["Most updates were skipped."])
    sick = grpo.run(team.recipe(100))
    assert (sick["registered_as"], champion(NAME).version) == (f"models:/{NAME}/3", 2)
    assert sick["decision"]["reasons"] == ["Its training was not healthy: Most updates were skipped."]
    assert events(team) == []


def test_a_grandparents_rows_are_refused_before_training_on_a_machine_that_has_nothing(team):
    clean(team.recipe(0, "retention.days=0"))
    assert not list(team.home.glob("results/*/[0-9a-f]*"))
    shutil.rmtree(team.home)
    team.runtime.jobs.clear()
    with pytest.raises(UserError, match=f"training lineage of models:/{NAME}/2: 1 of val"):
        grpo.run(team.recipe(99, train="second", val="leaky"))
    assert (team.runtime.jobs, events(team)) == (["convert", "prepare"], ["failure"])


def test_the_monitor_always_evaluates_and_flags_a_fall(team, monkeypatch):
    team.runtime.jobs.clear()
    steady = grpo.monitor(team.recipe())
    monkeypatch.setattr(team.runtime, "handicap", 25)
    fallen = grpo.monitor(team.recipe())
    assert (steady["regression"], fallen["regression"], events(team)) == (False, True, ["regression"])
    assert "from 75.0% to 50.0% on the same rows" in fallen["regressions"][0]
    assert team.runtime.jobs.count("evaluate") == 2
    [curve] = team.mlflow.search_runs([steady["mlflow_experiment_id"]], "run_name = 'champion over time'")
    points = team.mlflow.get_metric_history(curve.info.run_id, "val/accuracy")
    assert sorted((point.step, point.value) for point in points) == [(1, 0.75), (2, 0.5)]


def test_when_the_champion_changes_during_the_gate_the_candidate_meets_the_new_one(team, monkeypatch):
    apply_decision, opponents = gate.apply_decision, []

    def after_a_rollback(name, decision, ancestors):
        opponents.append(decision.against)
        if len(opponents) == 1:
            assert rollback(NAME, None)[0]["champion"] == f"models:/{NAME}/1"
        return apply_decision(name, decision, ancestors)

    monkeypatch.setattr(gate, "apply_decision", after_a_rollback)
    middling = grpo.run(team.recipe(70))
    assert (opponents, middling["decision"]["promoted"]) == ([2, 1], True)
    assert events(team) == ["rollback", "promotion"]


def test_the_monitor_flags_a_worse_champion_that_was_set_by_hand(team):
    team.mlflow.set_registered_model_alias(NAME, "champion", "3")
    assert not grpo.monitor(team.recipe())["regression"]
    team.mlflow.set_registered_model_alias(NAME, "champion", "1")
    assert "between versions 3 and 1" in grpo.monitor(team.recipe())["regressions"][0]


def test_after_the_grader_changes_the_monitor_scores_the_last_champion_again(team, monkeypatch):
    team.mlflow.set_registered_model_alias(NAME, "champion", "3")
    grpo.monitor(team.recipe())
    monkeypatch.setattr(keys, "grader_identity", lambda: "stricter")
    monkeypatch.setattr(team.runtime, "handicap", 25)
    team.mlflow.set_registered_model_alias(NAME, "champion", "1")
    [regression] = grpo.monitor(team.recipe())["regressions"]  # version 1 has not fallen, by a like score
    assert "between versions 3 and 1: from 75.0% to 25.0%" in regression
    assert "evaluate earlier" not in grpo.monitor(team.recipe())["stages"]


def test_after_the_grader_changes_the_gate_scores_the_champion_again(team, monkeypatch):
    monkeypatch.setattr(keys, "grader_identity", lambda: "laxer")
    monkeypatch.setattr(team.runtime, "handicap", -25)
    same = grpo.run(team.recipe(49))  # other weights, which get the same rows right
    assert same["stages"]["evaluate champion"] == "built"
    assert same["decision"]["sets"]["val"]["difference"] == 0


def test_a_champion_is_found_again_when_its_project_has_moved(team, tmp_path):
    def recipe(folder):
        return team.recipe(50, "name=moving", f"publish.uri={folder}/published")

    first = grpo.run(recipe(tmp_path / "old"))
    again = grpo.run(recipe((tmp_path / "old").rename(tmp_path / "new")))
    assert (again["registered_as"], again["decision"]["repeated"]) == (first["registered_as"], True)
    assert (
        grpo.monitor(recipe((tmp_path / "new").rename(tmp_path / "newer")))["champion"] == "models:/moving/1"
    )


@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_truncated_lineage_is_written_again_and_not_published(team, is_sealed):
    recipe = team.recipe(60 + is_sealed, f"name=truncated-{is_sealed:d}")
    record = team.home / "lineage" / read_manifest(Path(grpo.train(recipe)["folder"])).content
    whole = (record / "seen.txt").read_text()
    (record / "seen.txt").write_text(whole.splitlines(keepends=True)[0])
    if not is_sealed:  # as the first release wrote it
        runs = json.loads((record / "runs.json").read_text())
        del runs["seal"], runs["seen_sha256"]
        (record / "runs.json").write_text(json.dumps(runs))
    assert Path(grpo.run(recipe)["published_uri"], "lineage/seen.txt").read_text() == whole


def test_a_reused_training_is_judged_by_the_tmpe_limit_of_today(team):
    assert grpo.train(team.recipe(99))["health_problems"] == []
    strict = grpo.run(team.recipe(99, "train.watchdog.tmpe=1.05"))
    assert (strict["stages"]["train"], strict["decision"]["promoted"]) == ("reused", False)
    assert "The median TMPE was 1.100" in strict["decision"]["reasons"][0]
    assert grpo.run(team.recipe(99))["decision"]["promoted"]


def test_an_artifact_store_that_cannot_be_written_is_refused_before_any_job(team, bucket, become_reader):
    team.mlflow.create_experiment("unstored", artifact_location=f"s3://{bucket}/runs")
    become_reader()
    team.runtime.jobs.clear()
    with pytest.raises(UserError, match="artifacts cannot be kept in s3://"):
        grpo.run(team.recipe(50, "name=unstored"))
    assert team.runtime.jobs == []


def test_no_model_becomes_champion_without_its_scores_and_lost_ones_are_stored_again(
    team, bucket, monkeypatch
):
    def references():
        return [tag for tag in team.mlflow.get_model_version("stored", "1").tags if REFERENCE_TAG in tag]

    team.mlflow.create_experiment("stored", artifact_location=f"s3://{bucket}/runs")
    recipe = team.recipe(50, "name=stored")

    def refusing_scores(request):
        is_score = re.search(r"/scores/\w+/", request.path)
        return (403, b"<Error><Code>AccessDenied</Code></Error>") if is_score else None

    with proxy(os.environ["AWS_ENDPOINT_URL"], refusing_scores) as s3, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_S3_ENDPOINT_URL", s3.url)
        with pytest.raises(UserError, match="AccessDenied"):
            grpo.run(recipe)
    assert champion("stored") is None
    assert grpo.run(recipe)["decision"]["promoted"]
    [tag] = references()
    team.mlflow.delete_model_version_tag("stored", "1", tag)
    assert grpo.run(recipe)["decision"]["repeated"] and references() == [tag]


def test_more_steps_on_a_promoted_training_leave_each_version_its_own_evidence(team):
    runs = [grpo.run(team.recipe(50, "name=longer", f"train.steps={steps}")) for steps in (2, 3)]
    for version, promoted, opponent in (("1", True, "random:tiny-smolvlm"), ("2", False, "models:/longer/1")):
        run = team.mlflow.get_run(team.mlflow.get_model_version("longer", version).run_id)
        assert run.info.run_id == runs[int(version) - 1]["mlflow_run_id"]
        assert run.data.tags["gate.promoted"] == str(promoted).lower()
        verdict = "promoted" if promoted else "not promoted"
        assert re.fullmatch(rf"{verdict}: run \d{{4}}-\d\d-\d\d \d\d:\d\d", run.info.run_name)
        note = run.data.tags["mlflow.note.content"]
        assert note.startswith(f"**{verdict.capitalize()}.** ") and "points on 80 rows" in note
        page = Path(team.mlflow.download_artifacts(run.info.run_id, "gate/comparison.html")).read_text()
        assert f"Before is <b>{opponent}</b>. After is <b>models:/longer/{version}</b>." in page
