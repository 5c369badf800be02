"""Calls flows from Python. A program, because Prefect reads its server's address on import."""

import json
from collections import Counter

from prefect import flow

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import grpo
from omnigrpo.infra.jobs.runtime import JobError, JobStoppedError
from omnigrpo.tasks.stages.tasks import stage

attempts = Counter()


@stage("failing")
def fail_with(error):
    attempts[error.__name__] += 1
    raise error("on purpose")


@flow
def failures():
    for error in (JobError, JobStoppedError, UserError):
        fail_with(error, return_state=True)


if __name__ == "__main__":
    recipe = load_recipe("smoke", ["name=from-python"])
    stages = [grpo.convert(recipe)["stages"], grpo.prepare(recipe)["stages"]]
    failures(return_state=True)
    print(json.dumps({"stages": stages, "attempts": attempts}))
