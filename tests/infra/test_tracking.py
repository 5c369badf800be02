"""Against a real MLflow server."""

import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.infra.jobs.runtime import JobStoppedError
from omnigrpo.infra.mlflow.client import legal_name
from omnigrpo.infra.mlflow.durable_queue import Spool
from omnigrpo.infra.mlflow.model_uris import fetch, location
from omnigrpo.infra.mlflow.registry import register
from omnigrpo.infra.mlflow.resuming import Training
from omnigrpo.infra.mlflow.run import FLUSH_SECONDS, relay, tracked_run
from omnigrpo.infra.services.service import free_port
from tests.support.link import Link
from tests.support.processes import eventually

KILLED_WITH_RECORDS_WAITING = """
import os, signal, sys
from omnigrpo.infra.mlflow.run import tracked_run
with tracked_run("tests", "killed", {}, lambda warning: None) as run:
    print(run.id, flush=True)
    sys.stdin.readline()
    run.log_curves({1: {"reward": 1}})
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def own_home(mlflow_server, tmp_path, monkeypatch):
    """So that no test sends what another left waiting."""
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path / "home"))


@pytest.fixture
def link(mlflow, mlflow_server, monkeypatch):
    """Runs reach the server through this. The `mlflow` fixture's client goes around it."""
    with Link(mlflow_server) as link:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", link.url)
        yield link


def open_run(warnings=None, training=None):
    return tracked_run("tests", "run", {}, print if warnings is None else warnings.append, training)


def train(folder, steps, until=None, value=0):
    with open_run(training=Training(folder, steps)) as run:
        run.log_params({"steps": steps})
        run.log_curves({step: {"reward": value} for step in range(1, (until or steps) + 1)})
        run.log_table({"steps": [steps]}, "table.json")
        run.paused = "out of budget" if until else None
    return run


def curve(mlflow, run, name):
    return sorted((point.step, point.value) for point in mlflow.get_metric_history(run.id, name))


def test_awkward_metric_names_are_all_stored_apart(mlflow):
    names = ["pass@1", "pass#1", "pass_1", "time(s)/gen", "../up", "a//b", "x" * 300, "x" * 301]
    with open_run() as run:
        run.log_metrics({1: {name: index for index, name in enumerate(names)}})
    stored = mlflow.get_run(run.id).data.metrics
    assert [stored[legal_name(name)] for name in names] == list(range(len(names)))
    assert "pass_1" in stored


def test_long_and_many_values_are_all_logged(mlflow):
    with open_run() as run:
        run.log_params({"template": "é" * 10_000, "many": {f"key{index}": index for index in range(300)}})
        run.log_metrics({1: {f"metric{index}": index for index in range(1500)}})
    data = mlflow.get_run(run.id).data
    assert (len(data.params), len(data.metrics), data.params["many.key7"]) == (301, 1500, "7")


@pytest.mark.parametrize(
    ("error", "status"), [(UserError, "FAILED"), (KeyboardInterrupt, "KILLED"), (JobStoppedError, "KILLED")]
)
def test_the_status_says_how_the_run_ended(mlflow, error, status):
    with pytest.raises(error), open_run() as run:
        raise error
    assert mlflow.get_run(run.id).info.status == status


def test_one_refused_record_does_not_hold_up_the_rest(mlflow):
    warnings = []
    with open_run(warnings) as run:
        run.set_tag("../not a name!", "value")
        run.log_metrics({1: {"reward": 1}})
    assert len(warnings) == 1
    assert (curve(mlflow, run, "reward"), mlflow.get_run(run.id).info.status) == ([(1, 1)], "FINISHED")


def test_points_logged_during_an_outage_arrive_later(mlflow, link):
    warnings = []
    with open_run(warnings) as run:
        link.cut()
        for step in (1, 2, 3):
            run.log_curves({step: {"reward": step}})
        eventually(lambda: warnings)
        assert curve(mlflow, run, "reward") == []
        link.mend()
    assert curve(mlflow, run, "reward") == [(1, 1), (2, 2), (3, 3)]


def test_a_run_that_ends_in_an_outage_is_completed_by_the_next(mlflow, link, monkeypatch):
    monkeypatch.setitem(FLUSH_SECONDS, "FINISHED", 0.1)
    with open_run() as run:
        link.cut()
        run.log_curves({1: {"reward": 1, "loss": math.nan}})
        run.log_text("page", "page.html")
    monkeypatch.setitem(FLUSH_SECONDS, "FINISHED", 60)
    link.mend()
    assert (curve(mlflow, run, "reward"), mlflow.get_run(run.id).info.status) == ([], "RUNNING")
    with open_run():
        pass
    assert (curve(mlflow, run, "reward"), mlflow.get_run(run.id).info.status) == ([(1, 1)], "FINISHED")
    assert math.isnan(mlflow.get_run(run.id).data.metrics["loss"])
    assert [file.path for file in mlflow.list_artifacts(run.id)] == ["page.html"]
    assert Spool.unfinished() == []


def test_the_run_of_a_killed_flow_is_completed_and_marked_but_a_living_one_is_left(mlflow, link):
    command = [sys.executable, "-c", KILLED_WITH_RECORDS_WAITING]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as flow:
        killed = SimpleNamespace(id=flow.stdout.readline().strip())
        link.cut()
    link.mend()
    with open_run() as living:
        living.set_tag("still", "going")
        with open_run():
            pass
        assert mlflow.get_run(living.id).info.status == "RUNNING"
    assert (curve(mlflow, killed, "reward"), mlflow.get_run(killed.id).info.status) == ([(1, 1)], "KILLED")


def test_a_training_has_one_run_when_it_is_continued_and_extended(mlflow, tmp_path):
    paused = train(tmp_path, 3, until=2, value=0)
    assert mlflow.get_run(paused.id).info.status == "KILLED"
    assert paused.id == train(tmp_path, 3, value=1).id == train(tmp_path, 4, value=2).id
    run = mlflow.get_run(paused.id)
    assert curve(mlflow, paused, "reward") == [(1, 0), (2, 0), (3, 1), (4, 2)]
    assert (run.info.status, run.data.params["steps"], run.data.tags["latest.steps"]) == (
        "FINISHED",
        "3",
        "4",
    )
    table = mlflow.load_table(paused.experiment_id, "table.json", [paused.id])
    assert table["steps"].tolist() == [4]


def test_a_run_is_not_reopened_for_a_repeat_a_shorter_training_a_rival_or_once_deleted(mlflow, tmp_path):
    runs = [train(tmp_path, 3), train(tmp_path, 3), train(tmp_path, 2)]
    mlflow.delete_run(runs[-1].id)
    with open_run(training=Training(tmp_path, 5)) as rival:
        runs += [rival, train(tmp_path, 5)]
    assert len({run.id for run in runs}) == 5


@pytest.mark.parametrize("delivered", [True, False])
def test_a_run_that_published_goes_on_to_its_gate_but_not_to_more_steps(
    delivered, mlflow, link, tmp_path, monkeypatch
):
    def publish_and_stop():
        with open_run(training=Training(tmp_path, 3)) as run:
            run.log_curves({3: {"reward": 0}})
            if not delivered:
                link.cut()
            run.set_tag("published_uri", "s3://models/first")
            run.paused = "before the gate"
        link.mend()
        return run.id

    monkeypatch.setitem(FLUSH_SECONDS, "KILLED", 5 if delivered else 0.2)
    assert publish_and_stop() == (first := publish_and_stop())
    assert train(tmp_path, 4).id != first


def test_a_training_is_relaunched_in_an_outage(mlflow, link, tmp_path):
    first = train(tmp_path, 2, until=1)
    link.cut()
    with open_run(training=Training(tmp_path, 2)) as again:
        again.log_curves({2: {"reward": 0}})
        link.mend()
    assert curve(mlflow, first, "reward") == [(1, 0), (2, 0)]


def test_a_step_that_is_read_again_or_done_again_is_sent_once(mlflow, journal):
    with open_run() as run:
        for seconds in (2, 3):
            journal.begin_attempt()
            journal.log_metrics(1, {"reward": 0.5, "time/step": seconds})
            relay(run, "train", journal, journal.read_entries()[0])
            eventually(lambda: curve(mlflow, run, "train/reward"))
    assert (curve(mlflow, run, "train/reward"), curve(mlflow, run, "time/step")) == ([(1, 0.5)], [(1, 2)])


def test_a_warm_up_and_its_training_share_a_run_but_no_curve_and_no_count_of_steps(mlflow, journal, tmp_path):
    warm_up = Training(tmp_path / "sft", 5, "sft")
    for first, last in ((1, 3), (4, 5)):
        with open_run(training=warm_up) as run:
            for step in range(first, last + 1):
                journal.log_metrics(step, {"loss": 1 / step, "seconds/step": 7})
            relay(run, "sft", journal, journal.read_entries()[0])
            Training(tmp_path, 2).note_run("tests", run.experiment_id, run.id)
            run.paused = "out of budget"
    with open_run(training=Training(tmp_path, 2)) as trained:
        trained.log_curves({1: {"seconds/step": 9}})
    assert trained.id == run.id and len(curve(mlflow, run, "sft/loss")) == 5
    assert (curve(mlflow, run, "sft/seconds/step")[0], curve(mlflow, run, "seconds/step")) == (
        (1, 7),
        [(1, 9)],
    )
    with open_run(training=Training(tmp_path / "sft", 6, "sft")) as extended:
        assert extended.id != run.id  # GRPO starts anew from a longer warm-up


def test_no_secret_is_recorded(mlflow, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", token := "hf_not_for_the_record")
    with pytest.raises(OSError, match=token), open_run() as run:
        run.log_params({"environment": [token]})
        run.log_text(token, "recipe.yaml")
        raise OSError(f"401 for {token}")
    recorded = (
        str(mlflow.get_run(run.id).data)
        + Path(mlflow.download_artifacts(run.id, "recipe.yaml", tmp_path)).read_text()
    )
    assert (token in recorded, recorded.count("[redacted]")) == (False, 3)


def test_a_wrong_address_is_refused_without_its_password(monkeypatch):
    monkeypatch.setitem(os.environ, "MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI") as error, open_run():
        pass
    assert "secret" not in str(error.value)


def test_a_model_is_registered_once_and_fetched_by_alias(mlflow, bucket, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    files, manifest = bundle(tmp_path / "model", "card", {}, tmp_path)
    uris = [f"s3://{bucket}/model", str(tmp_path / "published")]
    with open_run() as run:
        for uri in uris:
            location(uri).put(files, manifest)
        versions = [register("aliased", uri, manifest.key, manifest.content, run.id) for uri in uris * 2]
    assert versions == [1, 2, 1, 2]
    mlflow.set_registered_model_alias("aliased", "champion", "1")
    assert fetch("models:/aliased@champion").manifest == fetch("models:/aliased/2").manifest == manifest
    with pytest.raises(UserError, match="no version of aliased is its nobody yet"):
        fetch("models:/aliased@nobody")
    mlflow.set_model_version_tag("aliased", "1", "omnigrpo.content", "another")
    with pytest.raises(UserError, match="no longer holds"):
        fetch("models:/aliased@champion")
