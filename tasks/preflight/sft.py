"""Checks that the supervised warm-up has targets to teach, and that they are what the rewards ask for."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from omnigrpo.core.data import synthetic
from omnigrpo.core.data.rows import Drop, attempt
from omnigrpo.core.data.sample import first_rows
from omnigrpo.core.data.targets import Target, TargetFormat
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.tasks.preflight.findings import Findings, Probe

NO_STEPS = "sft.steps is 0, so there is no warm-up to run. Set it, as in --set sft.steps=50."
_ROWS = 8


def targets_probe(recipe: Recipe) -> Probe:
    late = "Looking for the warm-up's targets took too long. `omnigrpo preview` shows the first few."
    return Probe("task", lambda: _target_findings(recipe), Findings(warnings=[late]))


def _target_findings(recipe: Recipe) -> Findings:
    target_format, sources = TargetFormat.of(recipe), [recipe.data.source, *recipe.data.mix]
    # Reading any other source would download all of it, so those are left to the job.
    local = [it for it in sources if it == synthetic.SOURCE or Path(it).is_absolute()]
    try:
        samples = [first_rows(it, recipe, _ROWS, require=target_format.response) for it in local]
    except (UserError, OSError):  # the data's own probe reports it
        return Findings()
    # Whether the chat template opens a think block takes torch to find out, and hardly changes the verdict.
    made = (attempt(target_format.target, row, False) for sample in samples for row in sample.examples)
    if targets := [target for target in made if not isinstance(target, Drop)]:
        found = Findings(warnings=list(_warnings(recipe, targets)))
        found.problems += _format_problems(recipe, targets) if local == sources else ()
        return found
    lacking = next((sample.passed_over for sample in samples if sample.passed_over), None)
    if lacking and local == sources:
        return Findings([f"No row has a response for the warm-up to teach: {lacking.detail}."])
    return Findings()


def _format_problems(recipe: Recipe, targets: Sequence[Target]) -> Iterator[str]:
    if _rewards_format(recipe) and all(it.from_answer and not it.formatted for it in targets):
        yield (
            f"The warm-up would teach {_shown(targets[0])}, as the first rows have no response, and that "
            f"is not in the format `{recipe.rewards.answer_format}`. Choose a rewards.answer_format that "
            "the answers fit, or name a column of responses in data.columns.response."
        )


def _warnings(recipe: Recipe, targets: Sequence[Target]) -> Iterator[str]:
    unformatted = [it for it in targets if not (it.formatted or it.from_answer)]
    if unformatted and _rewards_format(recipe):
        yield (
            f"The warm-up teaches responses that do not earn the format reward, such as "
            f"{_shown(unformatted[0])}. Check rewards.answer_format and rewards.think, or set "
            "data.columns.response to none to teach the answers in that format."
        )
    if recipe.rewards.think and any(it.from_answer for it in targets):
        yield (
            "Rows without a response teach an empty think block, after which the model may not reason. "
            "Name a column of worked responses in data.columns.response, or keep sft.steps low."
        )


def _rewards_format(recipe: Recipe) -> bool:
    return bool(recipe.rewards.weights.get("format"))


def _shown(target: Target) -> str:
    return repr(target.text if len(target.text) <= 80 else f"{target.text[:40]}...{target.text[-40:]}")
