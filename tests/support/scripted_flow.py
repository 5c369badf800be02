"""A command like `omnigrpo train`, on `scripted_training`: `NAME CONTROL STEPS [STAGES]`."""

import json
import sys
from pathlib import Path

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.cli.output import guard
from omnigrpo.infra.host.home import home
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.session import open_session
from omnigrpo.tasks.stages.tasks import stage
from tests.support.scripted_training import HELD_STEP, CountingSpec


@stage("train")
def train(session, job):
    return session.build(job).summary


def counting(recipe, control, number):
    history = home() / "training" / f"{recipe.name}-{number}"
    inputs = {"name": recipe.name, "steps": recipe.train.steps, "number": number}
    fields = {"recipe": recipe, "control": control, "save": history / "save"}
    return StageJob("train", inputs, "tests.support.scripted_training", CountingSpec, fields, history=history)


@flow()
def scripted(name: str, control: Path, steps: int, stages: int = 1):
    def pause_if_told(job, folder, seconds):
        if (control / "pause").exists() and folder.journal.read_progress().done == HELD_STEP:
            folder.request_pause("out of budget")

    recipe = load_recipe(None, [f"name={name}", f"train.steps={steps}"])
    jobs = [counting(recipe, control, number) for number in range(stages)]
    with open_session(recipe) as session:
        session.watch_jobs(pause_if_told)
        session.start_run(training=jobs[0])
        summaries = [train(session, job) for job in jobs]
        print(json.dumps(summaries[0]))


if __name__ == "__main__":
    sys.exit(guard(lambda: scripted(*sys.argv[1:]), as_json=False))
