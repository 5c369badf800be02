"""Registering deployments on a real Prefect server."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect.settings import PREFECT_API_URL, Settings, temporary_settings

from omnigrpo.flows.deployments import commands
from omnigrpo.infra.services.servers import SERVERS

NIGHT = "{recipe: smoke, timezone: UTC, train: 30 1 1 1 *}"
PAGE = 200  # the server's default


@pytest.fixture
def deploy(prefect, tmp_path, monkeypatch):
    pool, url = secrets.token_hex(4), str(prefect.base_url).rstrip("/")
    monkeypatch.setenv("PREFECT_API_URL", url)

    def deploy(*nights):
        (file := tmp_path / "schedules.yaml").write_text(f"version: 1\nnightly: [{', '.join(nights)}]")
        return commands.deploy(file, pool)[0]

    with temporary_settings({PREFECT_API_URL: url}):
        yield deploy


def test_a_schedule_behind_a_page_of_other_deployments_is_found_and_removed(deploy, prefect):
    [night] = deploy(NIGHT)["schedules"]
    flow = prefect.post("/flows/", json={"name": "theirs"}).json()["id"]
    for number in range(PAGE):
        theirs = {"name": f"a-{number}", "flow_id": flow, "tags": ["omnigrpo"]}
        prefect.post("/deployments/", json=theirs).raise_for_status()
    assert deploy()["removed"] == [night]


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
