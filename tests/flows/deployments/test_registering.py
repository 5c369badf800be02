"""Registering deployments on a real Prefect server."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect.settings import PREFECT_API_URL, Settings, temporary_settings

from omnigrpo.flows.cli import serving
from omnigrpo.infra.services.servers import SERVERS
from tests.support.http import proxy

NIGHT = "{recipe: smoke, timezone: UTC, train: 30 1 1 1 *}"
BOTH = NIGHT.replace("}", ", evaluate: 0 6 1 1 *}")
PAGE = 200  # the server's default


@pytest.fixture
def deploy(prefect, tmp_path, monkeypatch):
    pool, url = secrets.token_hex(4), str(prefect.base_url).rstrip("/")
    monkeypatch.setenv("PREFECT_API_URL", url)

    def deploy(*nights):
        (file := tmp_path / "schedules.yaml").write_text(f"version: 1\nnightly: [{', '.join(nights)}]")
        return serving.deploy(pool, file)[0]

    with temporary_settings({PREFECT_API_URL: url}):
        yield deploy


def test_a_schedule_behind_a_page_of_other_deployments_is_found_and_removed(deploy, prefect):
    [night] = deploy(NIGHT)["schedules"]
    flow = prefect.post("/flows/", json={"name": "theirs"}).json()["id"]
    for number in range(PAGE):
        theirs = {"name": f"a-{number}", "flow_id": flow, "tags": ["omnigrpo"]}
        prefect.post("/deployments/", json=theirs).raise_for_status()
    assert deploy()["removed"] == [night]


def test_what_was_paused_or_scheduled_in_the_ui_stays_so(deploy, prefect):
    ids = deploy(BOTH)["deployments"]
    training, evaluation, stage = (f"/deployments/{ids[name]}" for name in [*list(ids)[-2:], next(iter(ids))])
    [schedule] = prefect.get(f"{training}/schedules").json()
    prefect.patch(f"{training}/schedules/{schedule['id']}", json={"active": False}).raise_for_status()
    prefect.post(f"{evaluation}/pause_deployment").raise_for_status()
    weekly = {"schedule": {"cron": "0 3 1 1 *", "timezone": "UTC"}, "parameters": {"recipe": "smoke"}}
    prefect.post(f"{stage}/schedules", json=[weekly]).raise_for_status()
    assert sorted(deploy(BOTH.replace("30 1", "45 1"))["schedules"].values()) == [
        "0 3 1 1 * (UTC)",
        "0 6 1 1 * (UTC), paused",
        "45 1 1 1 * (UTC), paused",
    ]
    assert prefect.get(f"{stage}/schedules").json()[0]["parameters"] == weekly["parameters"]


def test_a_failing_server_is_not_taken_for_a_wrong_address(deploy, prefect):
    def failing(request):
        return (500, b"Internal Server Error") if request.path.endswith("/deployments/") else None

    with (
        proxy(str(prefect.base_url).removesuffix("/api/"), failing) as server,
        temporary_settings({PREFECT_API_URL: f"{server.url}/api"}),
        pytest.raises(OSError, match="The same command completes them"),
    ):
        deploy()


@pytest.mark.parametrize(
    "variables",
    [
        {"PREFECT_API_URL": "https://api.prefect.cloud/api/accounts/1-a/workspaces/2-b"},
        {"PREFECT_API_URL": "https://prefect.example.com/api"},
        {"PREFECT_API_URL": "http://prefect:4200/api", "PREFECT_UI_URL": "https://prefect.example.com"},
    ],
)
def test_links_lead_where_prefects_own_do(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert SERVERS["prefect"].ui_address == Settings().ui_url


def test_runs_are_submitted_and_deployments_replaced_while_others_write(deploy, prefect):
    """With no retries, as the form submits."""
    registered = deploy()
    form = next(iter(registered["deployments"].values()))

    def submit(_):
        poll = prefect.post(f"/work_pools/{registered['pool']}/get_scheduled_flow_runs", json={"limit": 1})
        run = prefect.post(f"/deployments/{form}/create_flow_run", json={"parameters": {"recipe": "smoke"}})
        return poll.status_code, run.status_code

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(submit, range(30))
        assert deploy(NIGHT)["schedules"]
        assert set(answers) == {(200, 201)}
    assert "database is locked" not in (SERVERS["prefect"].runtime_folder / "server.log").read_text()
