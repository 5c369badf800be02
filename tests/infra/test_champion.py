"""The champion alias, on a real MLflow server."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.mlflow import champion, registry, registry_lock
from omnigrpo.infra.services.service import free_port
from tests.support.http import proxy
from tests.support.scores import changed, decided

BETTER, EQUAL = changed(30, 5), changed(5, 5)


class Model:
    def __init__(self, run_id):
        self.name, self.run_id = f"model-{secrets.token_hex(4)}", run_id

    def register(self, weights, card=""):
        key = f"{self.name}-{weights}{card}"
        return registry.register(self.name, f"/{key}", key, key, self.run_id, {registry.WEIGHTS_TAG: weights})

    def decide(self, version, against, scores=BETTER, ancestors=(), trial=None):
        decision = decided(scores, version=version, against=against, trial=trial or f"{version} {against}")
        return champion.apply_decision(self.name, decision, ancestors)

    def promote(self, *weights):
        for each in weights:
            assert self.decide(self.register(each), self.champion).promoted

    def roll_back(self, to=None, check=lambda version: None):
        champion.roll_back(self.name, to, check)
        return self.champion

    @property
    def champion(self):
        return champion.registry_state(self.name).champion_number


@pytest.fixture
def model(mlflow):
    return Model(mlflow.create_run("0").info.run_id)


def test_rolling_back_retraces_the_promotions_and_passes_over_the_rest(model, mlflow):
    model.promote("a", "b")
    assert not model.decide(model.register("lost"), 2, EQUAL).promoted
    assert "not shown to beat version 2" in mlflow.get_model_version(model.name, "3").description
    model.promote("c")
    assert [model.champion, model.roll_back(), model.roll_back(), model.roll_back()] == [4, 2, 1, None]
    with pytest.raises(UserError, match="no champion"):
        model.roll_back()
    assert model.roll_back(to=4) == 4
    assert model.roll_back() is None  # its predecessors stay rolled back


def test_going_back_several_at_once_rolls_back_those_between(model):
    model.promote("a", "b", "c")
    assert model.roll_back(to=1) == 1
    assert [it.rolled_back for it in champion.registry_state(model.name).versions.values()] == [
        False,
        True,
        True,
    ]


def test_an_alias_set_by_hand_is_rolled_back_but_not_to_a_model_that_is_gone(model, mlflow):
    def refuse(version):
        raise UserError(f"{version.reference} is gone")

    model.promote("a")
    mlflow.set_registered_model_alias(model.name, champion.ALIAS, str(model.register("b")))
    with pytest.raises(UserError, match="/1 is gone"):
        model.roll_back(check=refuse)
    with pytest.raises(UserError, match="no other version 9"):
        model.roll_back(to=9)
    assert [model.champion, model.roll_back()] == [2, 1]


def as_an_editor(request):
    """MLflow's login app (server/auth) wants MANAGE for these two, and EDIT for every other write."""
    if request.command == "DELETE" and request.path.endswith(("/alias", "/model-versions/delete-tag")):
        return 403, b"Permission denied"
    return None


def test_with_the_edit_permission_a_rollback_is_done_whole_or_refused_untouched(
    model, mlflow_server, monkeypatch
):
    with proxy(mlflow_server, as_an_editor) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        model.promote("a", "b")
        assert model.roll_back() == 1
        before = champion.registry_state(model.name)
        for to in (None, 2):
            with pytest.raises(UserError, match="takes MANAGE"):
                model.roll_back(to)
            assert champion.registry_state(model.name) == before


@pytest.mark.parametrize("arrives", [False, True])
def test_a_rollback_whose_alias_fails_is_undone_unless_only_the_answer_was_lost(
    arrives, model, mlflow_server, monkeypatch
):
    def failing(request):
        if request.command == "POST" and request.path.endswith("/alias"):
            if arrives:
                request.forward()
            return 500, {"error_code": "INTERNAL_ERROR", "message": "The database is away."}
        return None

    model.promote("a", "b", "c")
    with proxy(mlflow_server, failing) as server, nullcontext() if arrives else pytest.raises(UserError):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        model.roll_back(to=1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    marked = [it.rolled_back for it in champion.registry_state(model.name).versions.values()]
    assert (model.champion, marked) == ((1, [False, True, True]) if arrives else (3, [False] * 3))


def test_a_registry_that_may_not_be_written_names_the_permission(model, mlflow_server, monkeypatch):
    with proxy(mlflow_server, lambda request: (403, b"Permission denied")) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        with pytest.raises(UserError, match="EDIT permission"):
            model.register("a")


def test_rolled_back_weights_and_their_descendants_are_not_promoted(model):
    model.promote("a", "bad")
    model.roll_back()
    rerun = model.decide(2, 1)
    recarded = model.decide(model.register("bad", card="other"), 1)
    child = model.decide(model.register("child"), 1, ancestors={"a", "bad"})
    for decision in (rerun, recarded, child):
        assert not decision.promoted and "rolled back" in decision.reasons[0]
    assert model.decide(model.register("sibling"), 1, ancestors={"a"}).promoted


def test_a_rerun_gets_the_first_decision_and_does_not_undo_a_change_by_hand(model, mlflow):
    model.promote("a", "b")
    again = model.decide(2, 2, EQUAL)
    assert (again.promoted, again.repeated, again.against) == (True, True, 1)
    lost = model.register("c")
    assert not model.decide(lost, 2, EQUAL).repeated
    luckier = model.decide(lost, 2, BETTER)
    assert (luckier.promoted, luckier.repeated) == (False, True)
    mlflow.set_registered_model_alias(model.name, champion.ALIAS, "1")
    assert not model.decide(2, 1).promoted and model.champion == 1


def test_a_promotion_that_was_cut_short_is_completed_and_announced_by_the_next_run(model, mlflow):
    model.promote("a")
    for lost_alias in (False, True):
        mlflow.delete_model_version_tag(model.name, "1", champion.PROMOTED_TAG)
        if lost_alias:
            mlflow.delete_registered_model_alias(model.name, champion.ALIAS)
        completed = model.decide(1, model.champion)
        assert (completed.promoted, completed.repeated, model.champion) == (True, False, 1)


def test_of_runs_that_beat_the_same_champion_at_once_one_wins_and_the_others_must_compare_again(model):
    model.promote("a")
    together = threading.Barrier(3)

    def compete(weights):
        shared, own = model.register("shared"), model.register(weights)
        together.wait()
        return shared, model.decide(own, 1)

    with ThreadPoolExecutor(3) as pool:
        shared, decisions = zip(*pool.map(compete, "bcd"), strict=True)
    assert [decision.version for decision in decisions if decision] == [model.champion]
    assert len(set(shared)) == 1


def test_a_dead_writers_claim_is_waited_out_and_a_slow_writer_does_not_write(model, mlflow, monkeypatch):
    model.register("a")
    mlflow.set_registered_model_tag(model.name, registry_lock.CLAIM_TAG + "dead", "1")
    monkeypatch.setattr(registry_lock, "STALE_SECONDS", 0.5)
    with registry_lock.exclusively(mlflow, model.name) as check:
        time.sleep(0.3)
        with pytest.raises(registry_lock.LockLapsedError):
            check()
    assert mlflow.get_registered_model(model.name).tags == {}


def test_registering_outlasts_an_outage_or_says_how_to_complete_it(model, mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(registry, "PAUSE_SECONDS", 0.1)
    with monkeypatch.context() as no_wait, pytest.raises(OSError, match="run the same command"):
        no_wait.setattr(registry, "OUTAGE_SECONDS", 0)
        model.register("a")
    threading.Timer(0.5, monkeypatch.setenv, ["MLFLOW_TRACKING_URI", mlflow_server]).start()
    assert model.register("a") == 1
