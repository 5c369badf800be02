"""The commands that run no job. Each imports what it alone needs."""

from collections.abc import Sequence
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows import reports
from omnigrpo.flows.process import Report


def grade(file: Path, name: str | None, overrides: Sequence[str]) -> Report:
    from omnigrpo.core.data.responses import grade_file
    from omnigrpo.core.rewards.grader import FailureWatch

    settings = load_recipe(name, overrides).rewards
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


def bench(name: str, options: Sequence[str]) -> Report:
    from omnigrpo.core.benchmarks.registry import run_benchmark

    for option in options:
        if "=" not in option:
            raise UserError(f"--set {option}: write it as option=value")
    summary = run_benchmark(name, dict(option.split("=", 1) for option in options))
    return summary, reports.of_values(summary)
