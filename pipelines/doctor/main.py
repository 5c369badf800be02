"""Runs the doctor's steps, in the order in which a training run would meet them."""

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
from omnigrpo.pipelines.doctor.report import DoctorReport
from omnigrpo.pipelines.workers.launch import start_workers

STEP_SECONDS = 300
ANSWER_SECONDS = 120  # for a step that can say which node or rank was silent
COMPILING_SECONDS = 900  # extra time for a step in which kernels compile, or an image is first read from disk


def main(spec: DoctorSpec, journal: Journal) -> Summary:
    report = DoctorReport(journal, STEP_SECONDS)
    if not ray.is_initialized():
        ray.init()
    report.run(lambda: _run_steps(spec, report))
    return {"checks": [check.model_dump() for check in report.checks]}


def _run_steps(spec: DoctorSpec, report: DoctorReport) -> None:
    recipe = spec.rehearsal
    with report.step("placement", recipe.cluster.wait_seconds) as step, reserve(recipe) as reservation:
        nodes = list(reservation.layout.devices)
        report.nodes = [node.name for node in nodes]
        step.detail = "; ".join(reservation.layout.describe())
        probes = list(probe_nodes(spec, nodes, ANSWER_SECONDS))
    for check in probes:
        report.add(check)
    if report.has_failed:
        return
    with ExitStack() as stack:
        with report.step("start", recipe.cluster.wait_seconds + COMPILING_SECONDS) as step:
            checkpoint = shrunken_checkpoint(spec)
            engine, trainer = stack.enter_context(
                start_workers(recipe, checkpoint, None, **nccl_logging(spec.work))
            )
            own = 0 if engine.shares_weights else sum(map(len, engine.hosts_by_replica))
            name = recipe.generation.chosen_engine
            step.detail = f"{len(trainer.actors)} trainer and {own} engine processes; the engine is {name}"
        with report.step("links") as step:
            for check in check_links(recipe, engine, trainer):
                report.add(check)
            step.detail = "an all-reduce was timed in every group of several ranks"
        processor = Processor(checkpoint.metadata_folder, recipe.model)
        _check_training(DoctorChecks(recipe, processor, engine, trainer), report, spec.work / "save")


def shrunken_checkpoint(spec: DoctorSpec) -> Checkpoint:
    source = write_random_model(spec.config, spec.work / "model")
    (folder := spec.work / "checkpoint").mkdir(exist_ok=True)
    convert(resolve_model(ModelSettings(source=str(source))), folder)
    return Checkpoint(folder)


def _check_training(checks: DoctorChecks, report: DoctorReport, save: Path) -> None:
    with report.step("collectives") as step:
        step.detail = checks.check_collectives(ANSWER_SECONDS)
    groups = _refit_and_sample(checks, report, version=0)
    with report.step("update", COMPILING_SECONDS) as step:
        step.detail = checks.update(groups)
    with report.step("save") as step:
        step.detail = checks.save(save)
    # This time the engine must replace its trained weights, and keep the frozen ones through its sleep.
    groups = _refit_and_sample(checks, report, version=1)
    with report.step("resume") as step:
        step.detail = checks.resume(save, groups)


def _refit_and_sample(checks: DoctorChecks, report: DoctorReport, version: int) -> list[Group]:
    again = " again" * bool(version)
    with report.step(f"wake{again}") as step:
        step.detail = checks.wake()
    with report.step(f"refit{again}") as step:
        step.detail = checks.refit(version)
    with report.step(f"generate{again}", COMPILING_SECONDS) as step:
        groups = checks.generate(version)
        step.detail = f"{sum(len(group.completions) for group in groups)} completions"
    with report.step(f"sleep{again}") as step:
        step.detail = checks.sleep()
    with report.step(f"tmpe{again}", COMPILING_SECONDS) as step:
        step.detail = checks.check_agreement(groups)
    return groups
