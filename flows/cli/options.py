"""Declares commands, and the arguments and options that several of them take."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from omnigrpo.flows.cli.output import Output, Report

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A shipped recipe's name, or a YAML file.")]
OptionalRecipe = Annotated[str | None, typer.Option("--recipe", help="Take the other settings from this.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the jobs' logs as they run.")]


def command[F: Callable[..., Report]](
    app: typer.Typer,
    runs_jobs: bool = False,
    exit_code: Callable[[dict[str, Any], bool], int] = lambda values, as_json: 0,
) -> Callable[[F], F]:
    """Register a function as a command that prints its report. It gets `--json`, and `-v` if it runs jobs."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def run(as_json: bool, verbose: bool = False, **arguments: Any) -> int:
            with Output(as_json, verbose) as output:
                values, text = function(**arguments)
                output.show(values, text)
            return exit_code(values, as_json)

        flags = {"as_json": Json, "verbose": Verbose} if runs_jobs else {"as_json": Json}
        parameters = list(inspect.signature(function).parameters.values())
        for name, option in flags.items():
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=option))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        app.command()(run)
        return function

    return register
