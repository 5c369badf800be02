"""From Prefect's form to MLflow's pages in Chromium, with omnigrpo installed from its wheel.

With SCREENSHOTS=DIR it keeps its pictures, two of which the manual shows.
"""

import contextlib
import os
import re
import subprocess
import sys
import zipfile

import httpx
import pytest
import yaml
from playwright.sync_api import expect
from prefect.utilities.schema_tools.hydration import HydrationContext, hydrate

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows.deployments.entrypoints import resolve
from tests.support.browser import browser_page, screenshot
from tests.support.command import omnigrpo
from tests.support.prefect_api import PrefectApi, slowly
from tests.support.run_form import field, open_form, submit, type_into
from tests.support.uv import ROOT, uv

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]
expect.set_options(timeout=45_000)

ONE_RANK = {"train.parallel.tp": 1, "train.parallel.ep": 1, "cluster.cpu_ranks": 1}
CHANGES = {"train.steps": 4, "train.optimizer.lr": "1e-5", **ONE_RANK}
SCHEDULES = "version: 1\nnightly: [{recipe: smoke, timezone: UTC, train: 30 1 1 1 *}]"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with modules of their own that have the names of ours."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "flows").mkdir()
    for module in ("flows/__init__.py", "tasks.py", "prefect.py"):
        (folder / module).write_text("raise ImportError('this one is the user\\'s')")
    return folder


@pytest.fixture(scope="module")
def served(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    uv("build", "--wheel", "--out-dir", site)
    zipfile.ZipFile(next(site.glob("*.whl"))).extractall(site)
    with contextlib.chdir(project):
        where = [sys.executable, "-c", "import omnigrpo.flows; print(omnigrpo.flows.__file__)"]
        assert str(site) in subprocess.check_output(
            where, env=os.environ | {"PYTHONPATH": str(site)}, text=True
        )
        yield omnigrpo(
            "home", "up", "--json", "--prefect-port=0", "--mlflow-port=0", PYTHONPATH=str(site)
        ).json
        omnigrpo("home", "down")


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def picture(project, tmp_path):
    folder = ROOT / os.environ.get("SCREENSHOTS", tmp_path)
    folder.mkdir(exist_ok=True)
    return lambda page, name: screenshot(page, folder / f"{name}.png", {str(project / "home"): "~/.omnigrpo"})


def start_run(page, changes):
    """Return the id of the run that the open form starts."""
    for key, value in changes.items():
        type_into(page, key, value)
    with page.expect_response("**/create_flow_run") as created:
        submit(page)
    run = created.value.json()["id"]  # the body goes with the page
    page.goto("about:blank")  # its polling would slow the run
    return run


def test_f22_the_form_changes_nothing_that_was_not_typed(page, served):
    open_form(page, served, "omni-clevr-1n8g")
    expect(page.get_by_text("press the down arrow key")).to_be_visible()
    folded = page.locator("button[aria-selected=false]", has_text=re.compile("^Change$"))
    expect(folded.first).to_be_visible()
    while folded.count():
        folded.first.dispatch_event("click")
    for key in ("train.seed", "model.revision"):
        box = field(page, key).locator("input, textarea")
        box.fill("7")
        box.fill("")
    page.route("**/create_flow_run", lambda route: route.abort(), times=1)  # it needs eight GPUs
    with page.expect_request("**/create_flow_run") as sent:
        submit(page)
    # As the server does, which drops the JSON boxes that are empty.
    parameters = hydrate(sent.value.post_data_json["parameters"], HydrationContext(raise_on_error=True))
    assert resolve(**parameters) == load_recipe("omni-clevr-1n8g")


def test_a_schedule_that_was_paused_stays_paused(page, served, project):
    (file := project / "schedules.yaml").write_text(SCHEDULES)
    [*_, night] = omnigrpo(project / "home", "up", file, "--json").json["deployments"].values()
    page.goto(f"{served['prefect_url']}/deployments/deployment/{night}")
    switch = page.locator(".deployment-schedule-card").get_by_role("switch").locator("visible=true")
    with page.expect_response("**/schedules/*"):
        switch.click()
    assert "(UTC), paused" in omnigrpo(project / "home", "up", file).stdout
    page.reload()
    expect(switch).not_to_be_checked()


def test_a_refused_run_opens_on_its_cause_and_remedy(page, served, picture):
    open_form(page, served, "smoke")
    run, api = start_run(page, {"train.parallel.tp": 3}), PrefectApi(served["prefect_url"])
    ending = api.ending(run)
    assert ending["name"] == "Failed"
    page.goto(f"{served['prefect_url']}/runs/flow-run/{run}")
    expect(cause := page.get_by_text(ending["message"].partition("\n")[0]).first).to_be_visible()
    cause.scroll_into_view_if_needed()
    picture(page, "prefect-refusal")
    slowly(lambda: "exited" in (log := api.log(run)) or "Traceback" in log, 60)
    assert "Traceback" not in (log := api.log(run)) and len(log) < 4000


def test_cancel_ends_the_run_and_its_task_as_cancelled(page, served):
    open_form(page, served, "smoke")
    run, api = start_run(page, ONE_RANK | {"name": "cancelled"}), PrefectApi(served["prefect_url"])
    slowly(lambda: api.task_states(run).get("convert") == "Running")
    page.goto(f"{served['prefect_url']}/runs/flow-run/{run}")
    page.get_by_role("button", name="Cancel").first.click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    assert api.ending(run)["name"] == "Cancelled"
    slowly(lambda: "Running" not in api.task_states(run).values(), 60)
    assert set(api.task_states(run).values()) == {"Completed", "Cancelled"}


def test_a_run_from_the_form_leads_to_its_curves_samples_and_model(page, served, picture):
    open_form(page, served, "smoke")
    steps = field(page, "train.steps")
    expect(steps).to_contain_text("Rollout steps.")
    type_into(page, "train.steps", 0)
    submit(page)
    expect(steps).to_contain_text("0 is less than the minimum of 1")
    page.set_viewport_size({"width": 1280, "height": 1500})
    page.get_by_text("Run Name").scroll_into_view_if_needed()
    picture(page, "prefect-form")
    page.set_viewport_size({"width": 1280, "height": 860})
    run = start_run(page, CHANGES)
    assert (ending := PrefectApi(served["prefect_url"]).ending(run))["name"] == "Completed", ending

    find_the_verdict(page, served, picture)
    follow_to_mlflow(page, served, run, picture)


def find_the_verdict(page, served, picture):
    """From MLflow's bare address, in a browser that has never been there."""
    page.goto(served["mlflow_url"])
    page.get_by_role("link", name="smoke", exact=True).first.click()
    run = page.get_by_role("link", name=re.compile(r"^not promoted: run \d{4}-\d\d-\d\d"))
    expect(run).to_be_in_viewport()
    picture(page, "mlflow-runs")
    run.click()
    for text in ("Not promoted.", "Accuracy before:", "Accuracy after:"):
        expect(page.get_by_text(text, exact=True).first).to_be_in_viewport()
    picture(page, "mlflow-verdict")


def follow_to_mlflow(page, served, run, picture):
    page.goto(f"{served['prefect_url']}/runs/flow-run/{run}")
    page.get_by_text("Artifacts", exact=True).locator("visible=true").first.click()
    card = page.get_by_text("mlflow-run").first
    card.scroll_into_view_if_needed()
    picture(page, "prefect-run")
    card.click()
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open the MLflow run").first.click(modifiers=["Control"])
    page.goto("about:blank")
    mlflow = opened.value
    mlflow.bring_to_front()
    mlflow.wait_for_url(f"{served['mlflow_url']}/**")
    check_recipe(served, re.search(r"/runs/(\w+)", mlflow.url)[1])

    mlflow.get_by_role("tab", name="Model metrics").click()
    mlflow.get_by_placeholder("Search metric charts").fill("train/(reward|tmpe|loss)$")
    chart = mlflow.locator("[data-testid=experiment-view-compare-runs-card]", has_text="reward").first
    chart.locator(".js-line").first.wait_for(state="attached")
    plotted = chart.locator(".js-plotly-plot").evaluate("plot => plot.data[0].x")
    assert plotted == list(range(1, CHANGES["train.steps"] + 1))
    picture(mlflow, "mlflow-curves")

    mlflow.get_by_role("tab", name="Artifacts").click()
    for name in ("samples", "step-00001.html"):
        mlflow.get_by_text(name, exact=True).first.click()
    image = mlflow.frame_locator("iframe").locator("img").first
    expect(image).to_have_js_property("naturalWidth", load_recipe("smoke").data.synthetic.size)
    picture(mlflow, "mlflow-samples")

    mlflow.get_by_role("tab", name="Overview").click()
    mlflow.locator("a[href*='/models/smoke/versions/1']").first.click()
    expect(mlflow.get_by_role("heading", name="Version 1")).to_be_visible()
    picture(mlflow, "mlflow-model")


def check_recipe(served, run_id):
    """What ran is the recipe with what was typed, and nothing else."""
    text = httpx.get(
        f"{served['mlflow_url']}/get-artifact?path=recipe.yaml&run_id={run_id}", trust_env=False
    ).text
    expected = load_recipe("smoke", [f"{key}={value}" for key, value in CHANGES.items()])
    assert Recipe.model_validate(yaml.safe_load(text)) == expected
