"""Processes of `scripted_flow` on one training, and what the servers know of them."""

import sys

from tests.support.command import Command
from tests.support.servers import runs_of, steps_told, variables_for

SCRIPTED_FLOW = (sys.executable, "-m", "tests.support.scripted_flow")


class Flows:
    def __init__(self, name, control, prefect, mlflow, cluster):
        self.name, self.control, self.prefect, self.mlflow = name, control, prefect, mlflow
        self.existing_cluster = {"RAY_ADDRESS": cluster.jobs_url, "RAY_AUTH_TOKEN": cluster.token}
        self.commands = []

    def start(self, steps=6, own_cluster=False):
        variables = variables_for(self.prefect, self.mlflow.tracking_uri)
        variables |= {} if own_cluster else self.existing_cluster
        arguments = (self.control / "home", self.name, self.control, steps)
        self.commands.append(Command(*arguments, program=SCRIPTED_FLOW, **variables))
        return self.commands[-1]

    def start_and_hold(self, **options):
        (self.control / "hold").touch()
        command = self.start(**options)
        command.watch(until=lambda: steps_told(self.mlflow, self.name) == [1, 2, 3])
        assert command.process.poll() is None, command.finish().stderr
        return command

    def stop(self):
        (self.control / "hold").unlink(missing_ok=True)
        for command in self.commands:
            command.process.kill()

    @property
    def jobs(self):
        return [int(pid) for pid in (self.control / "jobs").read_text().split()]

    @property
    def run(self):
        [only] = runs_of(self.mlflow, self.name)
        return only

    @property
    def flow_run(self):
        return f"/flow_runs/{self.run.data.tags['prefect.flow_run_id']}"

    def artifacts(self):
        query = {"artifacts": {"flow_run_id": {"any_": [self.run.data.tags["prefect.flow_run_id"]]}}}
        return {
            item["key"]: item["data"] for item in self.prefect.post("/artifacts/filter", json=query).json()
        }

    def assert_whole(self, steps):
        assert self.run.info.status == "FINISHED"
        assert steps_told(self.mlflow, self.name, "train/seconds") == list(range(1, steps + 1))
