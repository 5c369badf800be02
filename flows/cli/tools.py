"""The commands that need no server and run no job."""

from pathlib import Path
from typing import Annotated

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows.cli.options import OptionalRecipe, Set, command
from omnigrpo.flows.cli.output import Report, as_yaml

app = typer.Typer()


@command(app)
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response` and `answer`.")],
    recipe: OptionalRecipe = None,
    overrides: Set = None,
) -> Report:
    """Grade responses against their answers."""
    from omnigrpo.core.data.responses import grade_file
    from omnigrpo.core.recipes.loading import load_recipe
    from omnigrpo.core.rewards.grader import FailureWatch

    settings = load_recipe(recipe, overrides or []).rewards
    grades = grade_file(file, settings)
    FailureWatch(settings).check(grades, f"in {file.name}")
    verdicts = [grade.correct for grade in grades]
    failures = [{"row": row, "reason": grade.failure} for row, grade in enumerate(grades, 1) if grade.failed]
    summary = {
        "verdicts": verdicts,
        "rewards": [grade.reward for grade in grades],
        "failed": len(failures),
        "failures": failures,
    }
    lines = [
        f"{row}\t{'right' if grade.correct else 'wrong'}\t{grade.reward:.2f}\t{grade.failure or ''}".rstrip()
        for row, grade in enumerate(grades, 1)
    ]
    total = f"{sum(verdicts)} of {len(verdicts)} right; the grader failed on {len(failures)}."
    return summary, "\n".join([*lines, total])


@command(app)
def bench(
    name: Annotated[str, typer.Argument(help="The benchmark, such as step, convert or prepare.")],
    overrides: Set = None,
) -> Report:
    """Time a part of omnigrpo against another library's."""
    from omnigrpo.core.benchmarks.registry import run_benchmark

    for option in (options := overrides or []):
        if "=" not in option:
            raise UserError(f"--set {option}: write it as option=value")
    return as_yaml(run_benchmark(name, dict(option.split("=", 1) for option in options)))
