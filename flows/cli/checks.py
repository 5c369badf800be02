"""Checks of a recipe and its cluster, before a run."""

import sys
from typing import Annotated, Any

import typer

from omnigrpo.flows.cli.options import Json, Recipe, Set, Verbose
from omnigrpo.flows.process import BAD_INPUT, FAILED, Output

app = typer.Typer()


@app.command()
def plan(recipe: Recipe, overrides: Set = None, as_json: Json = False) -> int:
    """Check a recipe and estimate its memory, with no GPU or weights."""
    with Output(as_json) as output:
        from omnigrpo.flows import check_commands

        values, text = check_commands.plan(recipe, overrides or [])
        output.show(_with_error(values), text)
    return _exit_code(values, BAD_INPUT, as_json)


@app.command()
def doctor(
    recipe: Recipe,
    cpu: Annotated[bool, typer.Option("--cpu", help="Rehearse the layout on this machine's CPUs.")] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
    one_gpu: Annotated[
        bool, typer.Option("--one-gpu", help="Rehearse the layout, engine and precision on one GPU here.")
    ] = False,
) -> int:
    """Prove a recipe's cluster and layout with a shrunken model."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import check_commands

        values, text = check_commands.doctor(recipe, overrides or [], cpu, one_gpu)
        output.show(_with_error(values), text)
    return _exit_code(values, FAILED if values["checks"] else BAD_INPUT, as_json)


def _with_error(values: dict[str, Any]) -> dict[str, Any]:
    """As every command that fails has it."""
    return values if values["ok"] else values | {"error": "\n".join(values["problems"])}


def _exit_code(values: dict[str, Any], failure: int, as_json: bool) -> int:
    if values["ok"]:
        return 0
    if as_json:
        print(f"Error: {_with_error(values)['error']}", file=sys.stderr)
    elif not sys.stderr.isatty():  # the report may have gone elsewhere
        print("Error: the check failed. The report on standard output lists the problems.", file=sys.stderr)
    return failure
