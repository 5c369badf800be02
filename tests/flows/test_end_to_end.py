"""`omnigrpo run smoke` from an empty home, and what a user does next."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from mlflow import MlflowClient
from safetensors import safe_open

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.recipes.loading import load_recipe
from tests.support.command import Command, omnigrpo
from tests.support.processes import alive, eventually
from tests.support.published import cards_program

STAGES = ["convert", "prepare", "evaluate baseline", "train", "export", "evaluate trained", "publish"]
RAY_HEAD = "omnigrpo.infra.ray_node"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("end-to-end")


@pytest.fixture(scope="module")
def first(home):
    return omnigrpo(home, "run", "smoke", "--json")


@pytest.fixture(scope="module")
def served(home, first):
    """The UIs, started after the first run's own servers have gone."""
    up = omnigrpo(home, "up", "--json", "--prefect-port=0", "--mlflow-port=0")
    yield up.json
    assert omnigrpo(home, "down", "--json").json == dict.fromkeys(("worker", "prefect", "mlflow"), "stopped")
    assert alive(up.started) == []


@pytest.fixture(scope="module")
def second(home, served):
    return omnigrpo(home, "run", "smoke", "--json")


@pytest.fixture(scope="module")
def tracking(served):
    return MlflowClient(served["mlflow_url"], served["mlflow_url"])


def task_states(served, mlflow_run):
    query = {
        "flow_runs": {"id": {"any_": [mlflow_run.data.tags["prefect.flow_run_id"]]}},
        "sort": "EXPECTED_START_TIME_ASC",
    }
    tasks = httpx.post(f"{served['prefect_url']}/api/task_runs/filter", json=query, trust_env=False).json()
    assert tasks[0]["name"].startswith("plan")
    return [(task["name"], task["state_type"], task["run_count"]) for task in tasks[1:]]


def variables_for(served):
    return {"PREFECT_API_URL": f"{served['prefect_url']}/api", "MLFLOW_TRACKING_URI": served["mlflow_url"]}


def artifacts(tracking, run_id, folder=None):
    for entry in tracking.list_artifacts(run_id, folder):
        yield from artifacts(tracking, run_id, entry.path) if entry.is_dir else [entry.path]


def test_a_model_is_trained_and_published(first):
    summary = first.json
    assert summary["stages"] == dict.fromkeys(STAGES, "built")
    assert summary["baseline"]["n"] == summary["trained"]["n"] > 0
    assert (
        summary["comparison"]["difference"]
        == summary["trained"]["accuracy"] - summary["baseline"]["accuracy"]
    )
    assert (summary["decision"]["promoted"], summary["decision"]["against"]) == (False, None)
    published = Path(summary["published_uri"])
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=published, check=True)
    assert {"config.json", "tokenizer.json", "README.md", "manifest.json", "lineage"} <= {
        file.name for file in published.iterdir()
    }


def test_the_cards_program_sends_the_prompts_that_were_scored(first, tracking, monkeypatch):
    tags = tracking.get_run(first.json["mlflow_run_id"]).data.tags
    rows = Evaluation.load(Path(tags["result.evaluate trained"])).sets["val"].rows
    examples = PreparedData(Path(tags["result.prepare"])).held_out["val"]
    program = cards_program(Path(first.json["published_uri"]), monkeypatch)
    processor = Processor(Path(first.json["published_uri"]), load_recipe("smoke").model)
    for row in rows[:4]:
        example = examples[row.index]
        question = example.question.removeprefix("<image>").rpartition("\n")[0]
        program.ask(question, io.BytesIO(example.images[0].data))
        assert program.inputs["input_ids"][0].tolist() == list(processor.encode(example).token_ids)


def test_it_stays_on_loopback_and_leaves_no_process(first):
    servers = {f"omnigrpo.infra.services.{name}_app:create_app" for name in ("mlflow", "prefect")}
    assert {RAY_HEAD, *servers} <= first.programs
    assert first.addresses == {"127.0.0.1"}
    assert first.left_behind == []


def test_a_second_run_reuses_every_stage_without_starting_ray(first, second):
    assert second.json["stages"] == dict.fromkeys(STAGES, "reused")
    assert RAY_HEAD not in second.programs
    for name in ("baseline", "trained", "published_uri", "registered_as"):
        assert second.json[name] == first.json[name]


def test_each_run_has_one_whole_mlflow_run(first, second, tracking):
    steps = list(range(1, load_recipe("smoke").train.steps + 1))
    ids = [command.json["mlflow_run_id"] for command in (first, second)]
    runs = tracking.search_runs([first.json["mlflow_experiment_id"]], "tags.`prefect.flow` = 'omnigrpo-run'")
    assert {run.info.run_id for run in runs} == set(ids)
    card = f"model/{Path(first.json['published_uri']).name}/README.md"
    for run_id in ids:
        run = tracking.get_run(run_id)
        assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", str(steps[-1]))
        assert run.data.metrics["trained/accuracy"] == first.json["trained"]["accuracy"]
        assert sorted(point.step for point in tracking.get_metric_history(run_id, "train/reward")) == steps
        expected = {
            "recipe.yaml",
            "data/report.html",
            "evaluation/trained.json",
            "evaluation/comparison.html",
        }
        assert expected | {"samples/step-00001.html", card} <= set(artifacts(tracking, run_id))
    assert [version.run_id for version in tracking.search_model_versions("name = 'smoke'")] == ids[:1]


def test_prefect_kept_every_task_though_its_server_stopped_with_the_run(first, served, tracking):
    names = [*STAGES[:2], "check lineage", *STAGES[2:-1], "compare", "publish", "gate"]
    run = tracking.get_run(first.json["mlflow_run_id"])
    assert task_states(served, run) == [(name, "COMPLETED", 1) for name in names]


def test_the_champion_is_fetched_and_answers_as_the_trained_model_did(home, first, tracking):
    tracking.set_registered_model_alias("smoke", "champion", "1")
    checked = omnigrpo(home, "monitor", "smoke", "--json").json
    assert (checked["champion"], checked["stages"]["evaluate champion"]) == ("models:/smoke/1", "built")
    tags = tracking.get_run(first.json["mlflow_run_id"]).data.tags
    fetched, trained, baseline = (
        Evaluation.load(Path(folder)).table()["response"]
        for folder in (checked["folder"], tags["result.evaluate trained"], tags["result.evaluate baseline"])
    )
    assert fetched == trained != baseline


def test_a_registered_model_is_compared_with_the_base_model_from_stored_results(home, first, served):
    against = ["--against", load_recipe("smoke").model.source, "--set", "name=compared"]
    scored = omnigrpo(home, "evaluate", "smoke", "models:/smoke/1", *against, "--json").json
    assert (scored["comparison"], scored["leaks"]) == (first.json["comparison"], [])
    assert set(scored["stages"].values()) == {"reused"}


def test_a_registered_model_is_converted_by_its_name(home, first, served, tmp_path):
    options = ["--out", tmp_path / "ours", "--set", "model.check_parity=false", "--json"]
    converted = omnigrpo(home, "convert", "models:/smoke/1", *options).json
    with safe_open(Path(first.json["published_uri"], "model.safetensors"), "np") as published:
        assert converted["tensors"] >= len(published.keys()) > 0


def test_configured_servers_are_used_to_publish_to_a_bucket(first, served, tracking, bucket, tmp_path):
    settings = ["--set", "name=copied", "--set", f"publish.uri=s3://{bucket}/models"]
    model = first.json["published_uri"]
    copied = omnigrpo(tmp_path, "publish", "smoke", model, *settings, "--json", **variables_for(served)).json
    assert not (tmp_path / "servers").exists()
    assert tracking.get_model_version("copied", "1").source == copied["published_uri"]
    omnigrpo(tmp_path, "fetch", copied["published_uri"], "--out", tmp_path / "back")
    assert (tmp_path / "back/model.safetensors").read_bytes() == Path(model, "model.safetensors").read_bytes()


def test_stages_are_flows_too_and_only_a_crash_is_retried(home, served):
    environment = os.environ | variables_for(served) | {"OMNIGRPO_HOME": str(home)}
    output = subprocess.check_output([sys.executable, "-m", "tests.support.stage_flows"], env=environment)
    assert json.loads(output) == {
        "stages": [{"convert": "reused"}, {"prepare": "reused"}],
        "attempts": {"JobError": 2, "JobStoppedError": 1, "UserError": 1},
    }


def test_a_jobs_refusal_is_shown_bare_and_not_retried(home, served, tracking):
    command = omnigrpo(
        home, "train", "smoke", "--set", "name=refused", "--set", "data.max_prompt_tokens=8", expect=2
    )
    assert "Traceback" not in command.stderr
    [run] = tracking.search_runs([tracking.get_experiment_by_name("refused").experiment_id])
    assert run.info.status == "FAILED" and run.info.run_name.startswith("refused: train 20")
    assert "max\\_prompt\\_tokens" in run.data.tags["mlflow.note.content"].partition("\n")[0]
    eventually(
        lambda: task_states(served, run) == [("convert", "COMPLETED", 1), ("prepare", "FAILED", 1)], 30
    )


def test_sigterm_stops_the_job_and_marks_the_run_killed(home, served, tracking):
    command = Command(home, "train", "smoke", "--set", "name=stopped", "--set", "train.steps=1000")
    command.watch(until=lambda: "omnigrpo.pipelines.train" in command.programs)
    command.process.send_signal(signal.SIGTERM)
    command.finish()
    assert (command.code, command.left_behind) == (128 + signal.SIGTERM, []), command.stderr
    [run] = tracking.search_runs([tracking.get_experiment_by_name("stopped").experiment_id])
    assert run.info.status == "KILLED"
    assert len(list((home / "results/train").iterdir())) == 1
