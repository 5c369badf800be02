"""How flows begin, on real Prefect and MLflow servers. No job runs."""

import pytest
from prefect import context
from prefect.settings import PREFECT_API_URL, temporary_settings

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import grpo
from omnigrpo.flows.deployments import entrypoints
from omnigrpo.infra.host.webhook import URL_VARIABLE
from omnigrpo.tasks.decorators import drain_prefect, flow
from omnigrpo.tasks.preflight.review import require_runnable
from omnigrpo.tasks.stages.inputs import Inputs
from tests.support.data import facts, own_json_lines
from tests.support.webhook import receiving


@pytest.fixture(autouse=True)
def hook(prefect, mlflow, monkeypatch):
    with temporary_settings({PREFECT_API_URL: str(prefect.base_url)}), receiving() as server:
        monkeypatch.setattr(context, "GLOBAL_SETTINGS_CONTEXT", context.get_settings_context())  # for threads
        monkeypatch.setenv(URL_VARIABLE, server.url)
        yield server
        drain_prefect()


def test_a_session_repeats_neither_the_review_nor_the_pinning_that_it_is_given(tmp_path):
    recipe = load_recipe("smoke", [f"data.source={own_json_lines(tmp_path / 'data', facts(8))}"])
    review, inputs = require_runnable(recipe, ["prepare"]), Inputs.resolve(recipe)
    (tmp_path / "data").rename(tmp_path / "moved")

    @flow()
    def opening(reviewed: bool):
        with grpo.flow_session(recipe, ["prepare"], inputs, review if reviewed else None) as session:
            assert session.inputs is inputs

    opening(reviewed=True)
    with pytest.raises(UserError, match="There is no data at"):
        opening(reviewed=False)


def test_a_flow_after_preflight_keeps_its_name_and_leaves_the_webhook_to_its_caller(hook, tmp_path):
    recipe = load_recipe("smoke")
    publish = grpo.after_preflight("publish", require_runnable(recipe, ["publish"]), None)
    assert (publish.name, publish.parameters) == (grpo.publish.name, grpo.publish.parameters)
    with pytest.raises(UserError, match="not a model folder"):
        publish(recipe, model=str(tmp_path / "nothing"))
    assert hook.messages == []


def test_an_entry_point_takes_the_forms_values_and_reports_a_failure_once(hook):
    values = {"recipe": "smoke", "checkpoint": "/nowhere", "overrides": ["name=from-the-form"]}
    with pytest.raises(UserError, match="There is no folder /nowhere"):
        entrypoints.export(**values)
    assert [(it["event"], it["model"]) for it in hook.messages] == [("failure", "from-the-form")]
    function = entrypoints.export.fn
    assert f"{function.__module__}.{function.__name__}" == "omnigrpo.flows.deployments.entrypoints.export"
