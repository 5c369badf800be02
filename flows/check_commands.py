"""The commands that check a recipe and its cluster. A report that is not `ok` is still shown whole."""

from collections.abc import Sequence
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.tiny_recipe import on_one_gpu, on_this_machines_cpus
from omnigrpo.core.recipes.changes import as_overrides
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.process import Report
from omnigrpo.infra.host.environment import environment
from omnigrpo.infra.host.gpus import gpus_for
from omnigrpo.infra.jobs.specs import Check
from omnigrpo.tasks.preflight import report
from omnigrpo.tasks.preflight.review import STAGES, review
from omnigrpo.tasks.stages.inputs import load_for_this_machine, with_the_jobs_engine

ANSWER_SECONDS = 6  # for the hub, buckets and the runtime, so that the whole takes under ten
_NO_CLUSTER = {"RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""}


def plan(name: str, overrides: Sequence[str]) -> Report:
    try:
        recipe, preset = load_for_this_machine(name, overrides)
    except UserError as error:
        return _unreadable(error, gpus=None, memory_gib_per_gpu=None)
    result = review(recipe, STAGES, ANSWER_SECONDS)
    result.preset = as_overrides(preset)
    return report.as_values(result), report.as_text(result)


def doctor(name: str, overrides: Sequence[str], on_cpus: bool, one_gpu: bool = False) -> Report:
    """With no `checks`, the recipe was refused before anything ran."""
    from omnigrpo.tasks.preflight.doctor import examine  # `plan` should not wait for what starts jobs

    if on_cpus and one_gpu:
        raise UserError("--cpu and --one-gpu each say where to rehearse. Give one of them.")
    try:
        recipe = load_recipe(name, overrides) if on_cpus else load_for_this_machine(name, overrides)[0]
    except UserError as error:
        return _unreadable(error, checks=[])
    found = (result := review(recipe, STAGES, seconds=60)).found
    if found.problems:
        return {"ok": False, "problems": found.problems, "checks": []}, report.as_text(result)
    if found.model is None:
        raise UserError(" ".join([*found.warnings, "Run `omnigrpo up` first."]))
    if not (on_cpus or one_gpu):
        return _diagnosis(examine(recipe, found.model), found.missing_here)
    recipe = on_this_machines_cpus(recipe) if on_cpus else on_one_gpu(with_the_jobs_engine(recipe))
    with environment(_NO_CLUSTER | {"CUDA_VISIBLE_DEVICES": "".join(gpus_for(one_gpu))}):
        return _diagnosis(examine(recipe, found.model), [])


def _diagnosis(checks: Sequence[Check], missing: Sequence[str]) -> Report:
    """The shrunken model needs no hub and little disk, so a real run may still miss those."""
    problems = [str(check) for check in checks if check.status == "failed"]
    warnings = [str(check) for check in checks if check.status == "warning"]
    warnings += [text for text in missing if text not in {check.detail for check in checks}]
    values = {"ok": not problems, "problems": problems, "warnings": warnings}
    lines = [
        f"{check.status:<8}{check.step:<16}{f'{check.node}: ' if check.node else ''}{_summary(check)}"
        for check in checks
    ]
    sections = [lines, report.listed("Warnings:", warnings), report.listed("Problems:", problems)]
    text = "\n\n".join(
        "\n".join(section) for section in [*sections, [] if problems else ["Every step passed."]] if section
    )
    return values | {"checks": [check.model_dump() for check in checks]}, text


def _summary(check: Check) -> str:
    return check.detail if check.status == "ok" else "see below"


def _unreadable(error: UserError, **values: Any) -> Report:
    """A recipe's error lists its problems under a first line."""
    first, *listed = str(error).split("\n  - ")
    return {"ok": False, "problems": listed or [first], **values}, str(error)
