"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Recipe = Annotated[str, typer.Argument(metavar="RECIPE", help="A shipped recipe's name, or a YAML file.")]
OptionalRecipe = Annotated[str | None, typer.Option("--recipe", help="Take the other settings from this.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the jobs' logs as they run.")]
