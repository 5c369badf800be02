"""What Prefect's UI does, through the API that it uses."""

import time
from datetime import UTC, datetime, timedelta

import httpx

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def slowly(condition, seconds=900):
    """Like `eventually`, for conditions that cost a server some work."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(1.5)
    return value


class PrefectApi:
    def __init__(self, url):
        self.url = f"{url}/api"

    def call(self, method, path, body=None):
        for _ in range(5):
            response = httpx.request(method, self.url + path, json=body, trust_env=False, timeout=60)
            if response.status_code != 503:  # SQLite was locked; Prefect's own client tries again too
                break
            time.sleep(1)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def start(self, deployment, **parameters):
        return self.call("POST", f"/deployments/{deployment}/create_flow_run", {"parameters": parameters})[
            "id"
        ]

    def state(self, run):
        return self.call("GET", f"/flow_runs/{run}")["state"]

    def ending(self, run):
        return slowly(lambda: (state := self.state(run))["type"] in FINAL and state)

    def log(self, run):
        query = {"logs": {"flow_run_id": {"any_": [run]}}, "sort": "TIMESTAMP_ASC"}
        return "\n".join(line["message"] for line in self.call("POST", "/logs/filter", query))

    def task_states(self, run):
        tasks = self.call("POST", "/task_runs/filter", {"flow_runs": {"id": {"any_": [run]}}})
        return {task["name"]: task["state_name"] for task in tasks}

    def cancel(self, run):
        self.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}, "force": True})

    def due_runs(self, deployment):
        """Oldest first."""
        query = {
            "deployments": {"id": {"any_": [deployment]}},
            "flow_runs": {"expected_start_time": {"before_": datetime.now(UTC).isoformat()}},
            "sort": "EXPECTED_START_TIME_ASC",
        }
        return self.call("POST", "/flow_runs/filter", query)

    def miss_nights(self, deployment, count):
        """Have Prefect schedule the last nights of a daily schedule, as if no worker had been there."""
        before, now = {run["id"] for run in self.due_runs(deployment)}, datetime.now(UTC)
        span = {"start_time": (now - timedelta(days=count)).isoformat(), "end_time": now.isoformat()}
        self.call("POST", f"/deployments/{deployment}/schedule", span | {"min_runs": count})
        return [run["id"] for run in self.due_runs(deployment) if run["id"] not in before]
