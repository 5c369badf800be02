"""Tries a recipe's task: reads a few rows, makes their prompts, and has each reward grade their answers."""

from pathlib import Path

from omnigrpo.core.data import synthetic
from omnigrpo.core.data.sample import first_rows
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.families.family import Family
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.grader import Grader, require_metric
from omnigrpo.core.rewards.judge import JudgeError
from omnigrpo.tasks.preflight.findings import Findings, Probe, collecting_errors
from omnigrpo.tasks.preflight.sources import data_sources
from omnigrpo.tasks.stages.inputs import is_local

_ROWS = 3
_FAIL_ANYWHERE = ("has no function", "missing a required argument", "has no column", "SyntaxError", "iou: ")


def task_probe(recipe: Recipe, grades: bool) -> Probe:
    def ask() -> Findings:
        found = Findings()
        examples = [it for source in data_sources(recipe.data) for it in _rows_of(source, recipe, found)]
        if grades:
            _try_rewards(recipe, examples, found)
        return found

    late = "Trying the first rows and the rewards took too long. `omnigrpo preview` waits for them."
    return Probe("task", ask, Findings(warnings=[late]))


def reward_findings(recipe: Recipe, model: Family | None = None) -> Findings:
    found, rewards = Findings(), recipe.rewards
    with collecting_errors(found.problems):
        reward_snapshot(rewards, recipe.metric.reward)
    own = model.box_scale if model else None
    in_pixels = (rewards.iou.responses or own or rewards.iou.answers) == "pixels"
    if "iou" in rewards.used() and in_pixels and own != "pixels" and not rewards.iou.resized:
        found.warnings.append(
            "The model is asked for pixels of the stored image, but it sees a resized one. Unless all images "
            "have one size, set rewards.iou.responses to 0-1000."
        )
    if rewards.think and model and model.has_channels:
        found.warnings.append(
            f"{model.name} thinks in a channel of its own. rewards.think also asks it for think tags, "
            "which lose the format reward in its answer. Set rewards.think to false."
        )
    return found


def _rows_of(source: str, recipe: Recipe, found: Findings) -> list[Example]:
    if source != synthetic.SOURCE and not Path(source).is_absolute():  # reading it would download all of it
        return []
    try:
        sample = first_rows(source, recipe, _ROWS)
    except (UserError, OSError):  # the data's own probe reports it
        return []
    if sample.drops and not sample.examples and recipe.data.limits.faulty_share is None:
        found.problems.append(
            f"None of the first rows of {source} can be used. {'; '.join(sample.drop_lines())}"
        )
    found.warnings += sample.notes
    return sample.examples


def _try_rewards(recipe: Recipe, examples: list[Example], found: Findings) -> None:
    # Jobs that run elsewhere have other packages, devices and networks.
    here = is_local(recipe.cluster)
    failures, also = list[str](), recipe.metric.reward
    rewards = changed(recipe.rewards, {"judge.retries": min(recipe.rewards.judge.retries, 1)})
    try:
        code = reward_snapshot(rewards, also)
    except (UserError, OSError):  # `reward_findings` reports it
        return
    with collecting_errors(failures), Grader(rewards, False, code, also) as grader:
        try:
            grades = [grade for _, grade in grader.grade_right_answers(examples)]
        except JudgeError as error:
            (found.problems if here else found.warnings).append(" ".join(str(error).split()))
            return
        for name in rewards.used(also):
            failed = [
                (it, grade) for it, grade in zip(examples, grades, strict=True) if grade.failed_in(name)
            ]
            if failed:
                text = f"A reward fails on the right answer of {failed[0][0].id}. {failed[0][1].failure}"
                is_certain = len(failed) == len(examples) and "timed out" not in text
                (failures if is_certain else found.warnings).append(text)
        with collecting_errors(found.problems):
            require_metric(recipe.metric.name, [grade for grade in grades if not grade.failed])
    for text in failures:
        if here or any(cause in text for cause in _FAIL_ANYWHERE):
            found.problems.append(text)
        else:
            found.warnings.append(f"{text} That is on this machine; the jobs may have what it lacks.")
