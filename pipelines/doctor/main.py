"""The steps, in the order in which a run would meet them."""

from contextlib import ExitStack
from pathlib import Path

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.checkpoints.source import resolve_model
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import DoctorSpec, Summary
from omnigrpo.infra.ray.placement import reserve
from omnigrpo.pipelines.doctor.checks import DoctorChecks
from omnigrpo.pipelines.doctor.links import check_links, nccl_logging
from omnigrpo.pipelines.doctor.nodes import probe_nodes
from omnigrpo.pipelines.doctor.report import Chart
from omnigrpo.pipelines.workers.launch import start_fleets

STEP_SECONDS = 300
ANSWER_SECONDS = 120  # for a step that can say which node or rank was silent
COMPILING_SECONDS = 900  # more for a step in which kernels compile, or an image is first read from disk


def main(spec: DoctorSpec, journal: Journal) -> Summary:
    chart = Chart(journal, STEP_SECONDS)
    if not ray.is_initialized():
        ray.init()
    chart.follow(lambda: _examine(spec, chart))
    return {"checks": [check.model_dump() for check in chart.checks]}


def _examine(spec: DoctorSpec, chart: Chart) -> None:
    recipe = spec.rehearsal
    with chart.step("placement", recipe.cluster.wait_seconds) as step, reserve(recipe) as reservation:
        nodes = list(reservation.layout.devices)
        chart.nodes = [node.name for node in nodes]
        step.detail = "; ".join(reservation.layout.describe())
        probes = list(probe_nodes(spec, nodes, ANSWER_SECONDS))
    for check in probes:
        chart.add(check)
    if chart.has_failed:
        return
    with ExitStack() as stack:
        with chart.step("start", recipe.cluster.wait_seconds + COMPILING_SECONDS) as step:
            checkpoint = shrunken_checkpoint(spec)
            engine, trainer = stack.enter_context(
                start_fleets(recipe, checkpoint, None, **nccl_logging(spec.work))
            )
            own = 0 if engine.shares_weights else sum(map(len, engine.hosts_by_replica))
            name = recipe.generation.chosen_engine
            step.detail = f"{len(trainer.actors)} trainer and {own} engine processes; the engine is {name}"
        with chart.step("links") as step:
            for check in check_links(recipe, engine, trainer):
                chart.add(check)
            step.detail = "an all-reduce was timed in every group of several ranks"
        processor = Processor(checkpoint.metadata_folder, recipe.model)
        _rehearse(DoctorChecks(recipe, processor, engine, trainer), chart, spec.work / "save")


def shrunken_checkpoint(spec: DoctorSpec) -> Checkpoint:
    source = write_random_model(spec.config, spec.work / "model")
    (folder := spec.work / "checkpoint").mkdir(exist_ok=True)
    convert(resolve_model(ModelSettings(source=str(source))), folder)
    return Checkpoint(folder)


def _rehearse(patient: DoctorChecks, chart: Chart, save: Path) -> None:
    with chart.step("collectives") as step:
        step.detail = patient.check_collectives(ANSWER_SECONDS)
    groups = _hand_over_and_sample(patient, chart, version=0)
    with chart.step("update", COMPILING_SECONDS) as step:
        step.detail = patient.update(groups)
    with chart.step("save") as step:
        step.detail = patient.save(save)
    # Now the engine must give up what it had, and keep the frozen tensors through its sleep.
    groups = _hand_over_and_sample(patient, chart, version=1)
    with chart.step("resume") as step:
        step.detail = patient.resume(save, groups)


def _hand_over_and_sample(patient: DoctorChecks, chart: Chart, version: int) -> list[Group]:
    again = " again" * bool(version)
    with chart.step(f"wake{again}") as step:
        step.detail = patient.wake()
    with chart.step(f"refit{again}") as step:
        step.detail = patient.refit(version)
    with chart.step(f"generate{again}", COMPILING_SECONDS) as step:
        groups = patient.generate(version)
        step.detail = f"{sum(len(group.completions) for group in groups)} completions"
    with chart.step(f"sleep{again}") as step:
        step.detail = patient.sleep()
    with chart.step(f"tmpe{again}", COMPILING_SECONDS) as step:
        step.detail = patient.check_agreement(groups)
    return groups
