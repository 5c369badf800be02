"""Tools that need no server."""

from pathlib import Path
from typing import Annotated

import typer

from omnigrpo.flows.cli.options import Json, OptionalRecipe, Set
from omnigrpo.flows.process import Output

app = typer.Typer()


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response` and `answer`.")],
    recipe: OptionalRecipe = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Grade responses against their answers."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.grade(file, recipe, overrides or []))


@app.command()
def bench(
    name: Annotated[str, typer.Argument(help="The benchmark, such as step, convert or prepare.")],
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Time a part of omnigrpo beside its peer."""
    with Output(as_json) as output:
        from omnigrpo.flows import tool_commands

        output.show(*tool_commands.bench(name, overrides or []))
