"""The commands that check a recipe and its cluster. They print their whole report even when it fails."""

import sys
from typing import Annotated, Any

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows.cli.options import Recipe, Set, command
from omnigrpo.flows.cli.output import BAD_INPUT, FAILED, Report

ANSWER_SECONDS = 6  # to wait for the hub, buckets and the runtime, so that `plan` takes under ten
_NO_CLUSTER = {"RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""}

app = typer.Typer()


def _exit_code(values: dict[str, Any], as_json: bool) -> int:
    """Return the exit code of a report. One without `checks` refused the recipe before anything ran."""
    if values["ok"]:
        return 0
    if as_json:
        print(f"Error: {values['error']}", file=sys.stderr)
    elif not sys.stderr.isatty():  # the report may have gone elsewhere
        print("Error: the check failed. The report on standard output lists the problems.", file=sys.stderr)
    return FAILED if values.get("checks") else BAD_INPUT


@command(app, exit_code=_exit_code)
def plan(recipe: Recipe, overrides: Set = None) -> Report:
    """Check a recipe and estimate its memory, with no GPU or weights."""
    from omnigrpo.core.recipes.changes import as_overrides
    from omnigrpo.tasks.preflight import report
    from omnigrpo.tasks.preflight.review import STAGES, review
    from omnigrpo.tasks.stages.inputs import load_for_this_machine

    try:
        loaded, preset = load_for_this_machine(recipe, overrides or [])
    except UserError as error:
        return _unreadable(error, gpus=None, memory_gib_per_gpu=None, gpu_hours=None)
    result = review(loaded, STAGES, ANSWER_SECONDS)
    result.preset = as_overrides(preset)
    return _with_error(report.as_values(result), report.as_text(result))


@command(app, runs_jobs=True, exit_code=_exit_code)
def doctor(
    recipe: Recipe,
    cpu: Annotated[bool, typer.Option("--cpu", help="Rehearse the layout on this machine's CPUs.")] = False,
    overrides: Set = None,
    one_gpu: Annotated[
        bool, typer.Option("--one-gpu", help="Rehearse the layout, engine and precision on one GPU here.")
    ] = False,
) -> Report:
    """Test a recipe's cluster and layout with a tiny model."""
    from omnigrpo.core.planning.tiny_recipe import on_one_gpu, on_this_machines_cpus
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.infra.host.environment import environment
    from omnigrpo.infra.host.gpus import gpus_for
    from omnigrpo.tasks.preflight.doctor import examine
    from omnigrpo.tasks.preflight.report import as_text, doctor_report
    from omnigrpo.tasks.preflight.review import STAGES, review
    from omnigrpo.tasks.stages.inputs import load_for_this_machine, with_runtime_engine

    if cpu and one_gpu:
        raise UserError("--cpu and --one-gpu each say where to rehearse. Give one of them.")
    overrides = overrides or []
    try:
        loaded = load_recipe(recipe, overrides) if cpu else load_for_this_machine(recipe, overrides)[0]
    except UserError as error:
        return _unreadable(error, checks=[])
    found = (result := review(loaded, STAGES, seconds=60)).found
    if found.problems:
        return _with_error({"ok": False, "problems": found.problems, "checks": []}, as_text(result))
    if found.model is None:
        raise UserError(" ".join([*found.warnings, "Run `omnigrpo up` first."]))
    if not (cpu or one_gpu):
        return _with_error(*doctor_report(examine(loaded, found.model), found.missing_here))
    loaded = on_this_machines_cpus(loaded) if cpu else on_one_gpu(with_runtime_engine(loaded))
    with environment(_NO_CLUSTER | {"CUDA_VISIBLE_DEVICES": "".join(gpus_for(one_gpu))}):
        return _with_error(*doctor_report(examine(loaded, found.model), []))


def _unreadable(error: UserError, **values: Any) -> Report:
    """Report a recipe that cannot be loaded. Its error lists the problems under a first line."""
    first, *listed = str(error).split("\n  - ")
    return _with_error({"ok": False, "problems": listed or [first], **values}, str(error))


def _with_error(values: dict[str, Any], text: str) -> Report:
    """Add the `error` key, which the JSON of every failed command has."""
    return values if values["ok"] else values | {"error": "\n".join(values["problems"])}, text
