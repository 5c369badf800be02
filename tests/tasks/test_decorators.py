"""How flows and tasks end, on a real Prefect server."""

import pytest
from prefect import context
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, PREFECT_LOCAL_STORAGE_PATH, temporary_settings

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import grpo
from omnigrpo.infra.host.interruption import Interrupted
from omnigrpo.infra.jobs.runtime import JobError, JobStoppedError
from omnigrpo.tasks.decorators import drain_prefect, flow
from omnigrpo.tasks.stages.tasks import stage
from tests.support.processes import eventually


@pytest.fixture(autouse=True)
def leaves_no_pickle(prefect, tmp_path, monkeypatch):
    settings = {PREFECT_API_URL: str(prefect.base_url), PREFECT_LOCAL_STORAGE_PATH: tmp_path / "storage"}
    with temporary_settings(settings):
        monkeypatch.setattr(context, "GLOBAL_SETTINGS_CONTEXT", context.get_settings_context())  # for threads
        yield
        drain_prefect()
    assert list(tmp_path.glob("storage/*")) == []


def found(prefect, kind, run, **more):
    drain_prefect()
    return prefect.post(f"/{kind}/filter", json={kind: {"flow_run_id": {"any_": [str(run)]}}, **more}).json()


def run_failing(*errors):
    """Return the id of a flow run whose task raised each in turn, and what its caller got."""
    runs, left = [], list(errors)

    @stage("step")
    def step():
        raise left.pop(0)

    @flow()
    def failing():
        runs.append(flow_run.id)
        step()

    with pytest.raises(type(errors[-1])) as raised:
        failing()
    assert (raised.value, left) == (errors[-1], [])
    return runs[0]


def test_a_refusal_shows_its_cause_and_remedy_first_and_no_traceback(prefect):
    state = grpo.train(load_recipe("smoke", ["train.parallel.tp=3"]), return_state=True)
    with pytest.raises(UserError, match="tp") as refusal:
        state.result()
    run = state.state_details.flow_run_id
    logs = found(prefect, "logs", run, sort="TIMESTAMP_ASC")
    assert next(log["message"] for log in logs if log["level"] >= 40) == str(refusal.value) == state.message
    assert not any("Traceback" in log["message"] for log in logs)
    [artifact] = found(prefect, "artifacts", run)
    assert artifact["key"] == "failure" and "tp" in artifact["data"]


def test_a_fault_of_ours_has_one_traceback_and_its_text_stays_text(prefect):
    run = run_failing(JobError("The first attempt crashed."), KeyError("![x](y)"))
    errors = [
        log["message"] for log in found(prefect, "logs", run, sort="TIMESTAMP_ASC") if log["level"] >= 40
    ]
    assert errors[0] == "The first attempt crashed." and errors[1].startswith("KeyError")
    assert "".join(errors).count("Traceback") == 1
    assert found(prefect, "artifacts", run)[0]["data"] == r"KeyError: '\!\[x\](y)'"


@pytest.mark.parametrize("stop", [JobStoppedError("Stopped."), Interrupted(15)])
def test_a_task_that_was_stopped_is_cancelled(stop, prefect):
    run = run_failing(stop)
    eventually(lambda: [task["state_name"] for task in found(prefect, "task_runs", run)] == ["Cancelled"], 30)


def test_a_flow_with_retries_is_still_retried(tmp_path):
    attempts = []

    @flow()
    def flaky():
        attempts.append(None)
        if len(attempts) == 1:
            raise JobError("The cluster was lost.")
        return "done"

    assert flaky.with_options(retries=1)() == "done"
    next(tmp_path.glob("storage/*")).unlink()  # Prefect stores the error of an attempt that it retries
