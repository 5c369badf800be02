import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from omnigrpo.infra.services.servers import SERVERS
from omnigrpo.infra.services.service import release
from tests.support.prefect_api import PrefectApi
from tests.support.webhook import receiving

pytestmark = pytest.mark.system


@pytest.fixture
def prefect():
    service = SERVERS["prefect"].join()
    try:
        SERVERS["prefect"].wait(service)
        yield PrefectApi(service.url)
    finally:
        release(service)


def test_f21_missed_nights_train_once_and_a_dead_run_does_not_block_the_next(prefect):
    def work_on(*runs, stdin, **variables):
        command = [sys.executable, "-m", "tests.support.turn_taking", *runs]
        environment = os.environ | {"PREFECT_API_URL": prefect.url, **variables}
        return subprocess.Popen(command, env=environment, stdin=stdin, stdout=subprocess.PIPE, text=True)

    flow = prefect.call("POST", "/flows/", {"name": "night"})["id"]
    daily = [{"schedule": {"cron": f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"}}]
    deployment = prefect.call("POST", "/deployments/", {"name": "a", "flow_id": flow, "schedules": daily})[
        "id"
    ]
    missed = prefect.miss_nights(deployment, 3)

    with work_on(*missed, stdin=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == "training\n"
        assert [prefect.state(run)["name"] for run in missed] == ["Skipped", "Skipped", "Running"]
        meanwhile = prefect.start(deployment)
        with receiving() as hook:
            skipping = work_on(meanwhile, stdin=subprocess.DEVNULL, OMNIGRPO_WEBHOOK_URL=hook.url)
            assert skipping.communicate()[0] == ""
        assert [message["event"] for message in hook.messages] == ["skipped"]
        assert "still running" in prefect.state(meanwhile)["message"]
        holder.kill()

    next_night = prefect.start(deployment)
    assert work_on(next_night, stdin=subprocess.DEVNULL).communicate()[0] == "training\n"
    assert [prefect.state(run)["name"] for run in (missed[-1], next_night)] == ["Crashed", "Completed"]
