"""Against a real MLflow server."""

import os

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import bundle
from omnigrpo.infra.published import fetch, location
from omnigrpo.infra.services.servers import SERVERS
from omnigrpo.infra.services.service import free_port, release
from omnigrpo.infra.tracking.journals import JournalRelay
from omnigrpo.infra.tracking.registry import register
from omnigrpo.infra.tracking.run import legal_name, tracked_run
from tests.support.processes import eventually


def open_run(warnings=None):
    return tracked_run("tests", "run", {}, pytest.fail if warnings is None else warnings.append)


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


@pytest.mark.parametrize(("error", "status"), [(UserError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_the_status_says_how_the_run_ended(mlflow, error, status):
    with pytest.raises(error), open_run() as run:
        raise error
    assert mlflow.get_run(run.id).info.status == status


def test_one_refused_record_does_not_hold_up_the_rest(mlflow):
    warnings = []
    with open_run(warnings) as run:
        run.log_params({"steps": 1})
        run.log_params({"steps": 2})
        run.log_metrics({1: {"reward": 1}})
    assert len(warnings) == 1
    assert (curve(mlflow, run, "reward"), mlflow.get_run(run.id).info.status) == ([(1, 1)], "FINISHED")


def test_points_logged_during_an_outage_arrive_later(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path))
    server, warnings = SERVERS["mlflow"], []
    server.wait(service := server.join())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", service.url)
    with open_run(warnings) as run:
        release(service)
        for step in (1, 2, 3):
            run.log_metrics({step: {"reward": step}})
        eventually(lambda: warnings)
        server.wait(service := server.join(service.port))
    try:
        assert curve(run.client, run, "reward") == [(1, 1), (2, 2), (3, 3)]
    finally:
        release(service)


def test_a_journal_read_twice_is_sent_once(mlflow, journal):
    journal.log_metrics(1, {"reward": 0.5, "time/step": 2})
    with open_run() as run:
        relay = JournalRelay(run)
        for _ in range(2):
            relay.send("train", journal, journal.read_entries()[0])
            eventually(lambda: curve(mlflow, run, "train/reward"))
    assert (curve(mlflow, run, "train/reward"), curve(mlflow, run, "time/step")) == ([(1, 0.5)], [(1, 2)])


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
    with pytest.raises(UserError, match="find models:/aliased@nobody"):
        fetch("models:/aliased@nobody")
    mlflow.set_model_version_tag("aliased", "1", "omnigrpo.content", "another")
    with pytest.raises(UserError, match="no longer holds"):
        fetch("models:/aliased@champion")
