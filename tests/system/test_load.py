"""The embedded servers while a training takes both of two cores. `-s` shows the figures."""

import os
import signal
import statistics
import time

import psutil
import pytest

from tests.support.browser import browser_page
from tests.support.command import Command, omnigrpo
from tests.support.prefect_api import PrefectApi
from tests.support.run_form import open_form, submit, type_into

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

SUBMISSIONS = 30
SCHEDULES = "version: 1\nnightly: [{recipe: smoke, timezone: UTC, train: 30 1 1 1 *, evaluate: 0 6 1 1 *}]"


@pytest.fixture
def two_cores():
    """Every process that the test starts inherits them."""
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores := sorted(every)[:2])
    yield cores
    os.sched_setaffinity(0, every)


@pytest.fixture
def served(two_cores, tmp_path):
    yield omnigrpo(tmp_path, "up", "--json", "--prefect-port=0", "--mlflow-port=0").json
    omnigrpo(tmp_path, "down")


def steps_trained(home):
    journals = home.glob("training/*/journal/*.jsonl")
    return sum(file.read_text().count('"metrics"') for file in journals)


@pytest.fixture
def training(served, tmp_path):
    command = Command(tmp_path, "train", "smoke", "--set", "train.steps=10000")
    try:
        command.watch(until=lambda: steps_trained(tmp_path))
        yield command
    finally:
        command.process.send_signal(signal.SIGTERM)
        command.finish()


def test_thirty_submissions_and_new_schedules_succeed_beside_a_training(
    served, training, two_cores, tmp_path
):
    api, seconds, steps_before = PrefectApi(served["prefect_url"]), [], steps_trained(tmp_path)
    # The worker starts the submitted runs one at a time, and each is refused by its plan.
    api.call("PATCH", f"/work_pools/{served['pool']}", {"concurrency_limit": 1})
    (tmp_path / "schedules.yaml").write_text(SCHEDULES)
    psutil.cpu_percent(percpu=True)
    with browser_page() as page:
        for number in range(SUBMISSIONS):
            if number == SUBMISSIONS // 3:
                up = Command(tmp_path, "up", tmp_path / "schedules.yaml", "--json")
            open_form(page, served, "smoke")
            type_into(page, "train.parallel.tp", 3)
            with page.expect_response("**/create_flow_run") as created:
                submit(page)
                pressed = time.monotonic()
            assert created.value.status == 201, f"submission {number + 1}: {created.value.text()}"
            seconds.append(time.monotonic() - pressed)
    busy = statistics.mean(
        share for core, share in enumerate(psutil.cpu_percent(percpu=True)) if core in two_cores
    )
    steps = steps_trained(tmp_path) - steps_before
    logs = {log.parent.name: log.read_text() for log in tmp_path.glob("servers/running/*/*/server.log")}
    print(f"\nThe cores were {busy:.0f}% busy, and {steps} steps were trained.")
    print(f"Submit took {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s.")
    print("Bytes logged:", {name: len(text) for name, text in logs.items()})

    assert up.finish().code == 0, up.stderr
    assert sorted(up.json["schedules"]) == ["smoke-evaluation", "smoke-training"]
    assert len(api.due_runs(served["deployments"]["run"])) == SUBMISSIONS
    assert training.process.poll() is None and steps > 0 and busy > 90
    assert "database is locked" not in logs["prefect"] + logs["mlflow"]
