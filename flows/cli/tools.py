"""The command that runs a benchmark."""

from typing import Annotated

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows.cli.options import Set, command
from omnigrpo.flows.cli.output import Report, as_yaml

app = typer.Typer()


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
