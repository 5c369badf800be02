"""What orchestration and tracking cost, on running servers. Run with -s to see the figures."""

import os
import random
import sys
import time

import pytest

from omnigrpo.core.data.synthetic import QUESTION, draw_scene
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.tracking import SampleRollout
from omnigrpo.infra.mlflow.run import relay, tracked_run
from omnigrpo.infra.services.servers import SERVERS
from omnigrpo.infra.services.service import supervisor_of
from tests.support.command import Command
from tests.support.processes import descendants
from tests.support.servers import variables_for

pytestmark = pytest.mark.system

SECONDS_A_STAGE = 15
QUICKSTART_STEP_SECONDS = 17  # on two cores
METRICS_A_STEP = 40
SAMPLES_A_STEP = 2
# With the imports of a real command, and in its order.
COMMAND = """
import sys
from omnigrpo.flows.cli import guard

def command():
    from omnigrpo.flows.cli import launch
    from omnigrpo.flows import grpo
    from tests.support.scripted_flow import scripted
    scripted(*sys.argv[1:])
    drain_prefect()

sys.exit(guard(command, as_json=False))
"""


def cpu_seconds(*servers):
    supervisors = [supervisor_of(SERVERS[name].runtime_folder).find() for name in servers]
    return sum(
        sum(process.cpu_times()[:2]) for supervisor in supervisors for process in descendants(supervisor.pid)
    )


@pytest.mark.parametrize("stages", [7, 1])  # as in `omnigrpo run`, and a stage on its own
def test_orchestration_adds_little_to_a_stage(mlflow, prefect, tmp_path, stages):
    """The stages do nothing, so the whole command is overhead: Python, Prefect, MLflow, Ray and each job."""
    program = (sys.executable, "-c", COMMAND)
    variables = variables_for(prefect, mlflow.tracking_uri)
    began, cpu_before = time.monotonic(), sum(os.times()[2:4]) + cpu_seconds("prefect", "mlflow")
    command = Command(tmp_path, "idle", tmp_path, 1, stages, program=program, **variables)
    command.process.wait()
    seconds = time.monotonic() - began
    cpu = sum(os.times()[2:4]) + cpu_seconds("prefect", "mlflow") - cpu_before
    assert command.finish().code == 0, command.stderr
    assert len((tmp_path / "jobs").read_text().split()) == stages
    print(f"{stages} stages, each {seconds / stages:.1f} s, and {cpu / stages:.1f} s of CPU")
    assert seconds / stages <= SECONDS_A_STAGE


def test_tracking_takes_under_a_hundredth_of_a_quickstart_step(mlflow, journal):
    """Counts the CPU time of it all: the job writing, the flow sending and the server storing."""
    recipe, chance, steps = load_recipe("quickstart"), random.Random(0), 50
    group = recipe.train.group_size
    scenes = [draw_scene(4, recipe.data.synthetic.size, chance) for _ in range(SAMPLES_A_STEP * (steps + 1))]
    offset, in_job = 0, 0.0

    def step(run, number):
        nonlocal offset, in_job
        began = time.perf_counter()
        journal.log_metrics(number, {f"figure{index}": chance.random() for index in range(METRICS_A_STEP)})
        journal.progress(number, steps, "a note")
        shown = [scenes.pop() for _ in range(SAMPLES_A_STEP)]
        journal.log_samples(
            number,
            [SampleRollout("1", QUESTION, "4", [scene], ["4"] * group, [1] * group) for scene in shown],
        )
        in_job += time.perf_counter() - began
        entries, offset = journal.read_entries(offset)
        relay(run, "train", journal, entries)

    with tracked_run("overhead", "first use loads code", {}, pytest.fail) as run:
        step(run, 1)
    before, in_job = time.process_time() + cpu_seconds("mlflow"), 0.0
    with tracked_run("overhead", "measured", {}, pytest.fail) as run:
        for number in range(1, steps + 1):
            step(run, number)
    cost = (time.process_time() + cpu_seconds("mlflow") - before) / steps
    assert len(mlflow.get_metric_history(run.id, "train/figure0")) == steps
    print(f"tracking: {1000 * cost:.0f} ms of CPU a step, {cost / QUICKSTART_STEP_SECONDS:.2%} of one")
    print(f"the step itself waits {1000 * in_job / steps:.1f} ms")
    assert cost < QUICKSTART_STEP_SECONDS / 100
