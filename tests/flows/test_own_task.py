"""The daily loop on what `omnigrpo init` writes, with a tiny model. The training is started from Python."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from omnigrpo.core.data.starter import write_starter
from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.flows.cli import checks, runs, task
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.storage.runs import RunRecord, StageRecord, read_run, recording
from tests.support.command import Command, as_flags, omnigrpo
from tests.support.data import write
from tests.support.judge import judge_server

MINE = """
extends: recipe.yaml
run_name: first try
model: {source: "random:tiny-smolvlm"}
prompt: {template: "{{ question }} Be within {{ tolerance }}."}
rewards:
  weights: {"rewards.py:closeness": 1, "omnigrpo.core.rewards.examples:letter_share": 1}
evaluate: {metric: letter_share}
generation: {engine: megatron}
train:
  steps: 6
  prompts_per_step: 4
  precision: fp32
  optimizer: {lr: 3.0e-3, schedule: linear, decay_to: 0.5}
  validation: {every: 3, rows: 8}
  checkpoints: {keep_best: 1}
"""
FROM_PYTHON = """
import json, sys
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import grpo

print(json.dumps(grpo.run(load_recipe(sys.argv[1]))))
"""
IN_A_FLOW = """
import httpx, os
from prefect import get_client
from omnigrpo.tasks.decorators import flow

@flow(name="looking")
def look():
    addresses = str(get_client().api_url).rstrip("/"), os.environ["MLFLOW_TRACKING_URI"]
    return [httpx.get(f"{it}/health").status_code for it in addresses]

print(look())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-task")
    omnigrpo(folder / "home", "init", folder / "my task")
    return SimpleNamespace(home=folder / "home", recipe=str(write(folder / "my task/mine.yaml", MINE)))


@pytest.fixture(autouse=True)
def in_its_home(project, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(project.home))
    monkeypatch.delenv("RAY_ADDRESS")


@pytest.fixture(scope="module")
def trained(project):
    def is_training():
        records = (json.loads(file.read_bytes()) for file in project.home.glob("runs/*.json"))
        return any(" left, " in it["stages"].get("train", {}).get("progress", "") for it in records)

    python, theirs = (sys.executable, "-c", FROM_PYTHON), project.home.with_name("prefect")
    command = Command(project.home, project.recipe, program=python, PREFECT_HOME=str(theirs))
    command.watch(until=is_training)
    running = omnigrpo(project.home, "status", "--json").json["runs"]
    followed = Command(project.home, "logs", "--follow", "--stage=train")
    assert command.finish().code == 0, command.stderr
    assert not command.left_behind and not list(theirs.glob("*.db"))
    return SimpleNamespace(
        summary=command.json, log=command.stderr, running=running, followed=followed.finish()
    )


def test_a_flow_that_python_calls_gets_the_embedded_servers_and_leaves_none(project, tmp_path):
    python = (sys.executable, "-c", IN_A_FLOW)
    command = Command(project.home, program=python, PREFECT_HOME=str(tmp_path)).finish()
    assert command.json == [200, 200], command.stderr
    assert command.started and not command.left_behind
    assert (project.home / "servers/prefect/prefect.db").exists() and not list(tmp_path.glob("*.db"))


def test_init_overwrites_nothing(project):
    with pytest.raises(UserError, match="never overwritten"):
        write_starter(Path(project.recipe).parent)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.columns.question=qestion", "'qestion', which is no column"),
        ("prompt.template={{ tolerence }}", "'tolerence' is undefined"),
        ("rewards.accuracy=./rewards.py:closness", "no function 'closness'"),
        ("rewards.accuracy=./typo.py:reads", "no column tolerence; it has image"),
        ("evaluate.metric=closeness/gave_number", "closeness/gave_a_number"),
        ("rewards.weights.iou=1", "no box or point"),
    ],
)
def test_plan_finds_a_misspelt_column_function_or_part(override, cause, project, monkeypatch):
    monkeypatch.setattr(checks, "ANSWER_SECONDS", 120)
    monkeypatch.chdir(Path(project.recipe).parent)
    write(Path("typo.py"), "def reads(response, example): return example.columns['tolerence']")
    values, _ = checks.plan(project.recipe, [override])
    assert not values["ok"] and cause in values["error"]


def test_plan_asks_the_judge(project, monkeypatch):
    monkeypatch.setattr(checks, "ANSWER_SECONDS", 120)
    with judge_server(lambda case: (401, "no key")) as (judge, _):
        values, _ = checks.plan(project.recipe, ["rewards.weights.judge=1", f"rewards.judge={judge}"])
    assert "HTTP 401" in values["error"]


@pytest.mark.system
def test_the_metric_drives_the_summary_the_gate_validation_and_the_card(trained):
    before, after, decision = (trained.summary[name] for name in ("baseline", "trained", "decision"))
    assert (after["metric"], after["interval"][0] < after["score"] < after["interval"][1]) == (
        "letter_share",
        True,
    )
    assert trained.summary["comparison"]["difference"] == pytest.approx(after["score"] - before["score"])
    assert decision["promoted"] and " in letter_share on " in decision["reasons"][0]
    card = (Path(trained.summary["published_uri"]) / "README.md").read_text()
    assert f"| trained | {after['score']:.3f} |" in card and "tolerance=VALUE" in card
    (best,) = map(Path, trained.summary["training"]["best_checkpoints"])
    steps = [
        it["metrics"] for it in Journal(best.parents[1] / "journal").read_entries()[0] if "metrics" in it
    ]
    assert steps[int(best.name[-6:]) - 1]["validation/score"] == max(
        steps[it]["validation/letter_share"] for it in (2, 5)
    )
    assert {"rewards/closeness/gave_a_number", "rewards_by_type/many/letter_share"} <= steps[0].keys()
    assert steps[0]["lr"] == 3e-3 > steps[-1]["lr"] > 1.5e-3


@pytest.mark.system
def test_status_and_logs_show_a_run_while_it_runs_and_afterwards(trained):
    (running,) = trained.running
    assert (running["name"], running["recipe"], running["state"]) == ("first try", "my-task", "running")
    assert (
        "step 6/6: 0 s left, reward " in trained.followed.stdout
        and "0 grader failures" in trained.followed.stdout
    )
    values, text = runs.status("first try")
    assert (values["id"], values["state"], values["verdict"]) == (
        trained.summary["run_id"],
        "finished",
        "promoted",
    )
    assert "Score after      letter_share" in text


def test_a_run_whose_process_is_gone_is_shown_as_killed_and_a_damaged_record_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    with recording(RunRecord(id="a", stages={"train": StageRecord()})):
        assert read_run("a").state == "running"
        as_left = (tmp_path / "runs/a.json").read_bytes()
    write(tmp_path / "runs/a.json", as_left)
    write(tmp_path / "runs/b.json", as_left[:-9])
    assert {it["id"]: it["state"] for it in runs.status()[0]["runs"]} == {"a": "killed", "b": "damaged"}


@pytest.mark.system
def test_compare_pairs_two_runs_rows_although_their_prompts_differ(project, trained):
    changes = ["prompt.system=Count.", "run_name=untrained"]
    other = omnigrpo(project.home, "evaluate", project.recipe, "--json", *as_flags(changes)).json
    values, text = runs.compare("untrained", trained.summary["run_id"])
    assert values["settings"] == {"prompt.system": ["Count.", "You count objects."]}
    assert values["comparison"]["difference"] == pytest.approx(
        trained.summary["trained"]["score"] - other["score"]
    )
    assert "rows better" in text


@pytest.mark.system
def test_ask_gives_the_champion_the_prompt_of_training_and_gets_the_response_that_was_scored(
    project, trained
):
    record = read_run(trained.summary["run_id"])
    row = Evaluation.load(project.home / record.stages["evaluate trained"].result).main.rows[0]
    data = Path(project.recipe).with_name("data")
    cells = json.loads((data / "rows.jsonl").read_text().splitlines()[int(row.id.partition(":")[2]) - 1])
    asking = [
        "ask",
        "my-task@champion",
        cells["question"],
        data / cells["image"],
        "--set=generation.engine=megatron",
    ]
    asking += ["--set=train.precision=fp32", "--json", f"--column=tolerance={cells['tolerance']}"]
    answer = omnigrpo(project.home, *asking).json
    assert answer["response"] == row.responses[0].text
    assert answer["prompt"] == f"<s>system: You count objects.\nuser: {row.question}\nassistant:"
    with pytest.raises(UserError, match=r"'tolerance' is undefined.*--column"):
        task.ask(trained.summary["published_uri"], "How many?")
