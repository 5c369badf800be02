"""Verification cards."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omnigrpo.flows.cli.options import Json, Set, Verbose
from omnigrpo.flows.process import BAD_INPUT, FAILED, Output

app = typer.Typer()
cards = typer.Typer(help="Check and fill the verification cards, and write their pages.")
app.add_typer(cards, name="cards")


@app.command()
def verify(
    card: Annotated[str, typer.Argument(help="A card, such as smolvlm. docs/support.md lists them.")],
    setup: Annotated[str, typer.Argument(help="One of its setups, such as cpu.")],
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a card's setup afresh, fill its items and report drift."""
    with Output(as_json, verbose) as output:
        from omnigrpo.flows import verify_commands

        output.show(*verify_commands.verify(card, setup, overrides or []))


@cards.command()
def check(as_json: Json = False) -> int:
    """Check that every card is still true, and that the generated pages match."""
    with Output(as_json) as output:
        from omnigrpo.flows import verify_commands

        values, text = verify_commands.check()
        output.show(values, text)
    return _exit_code(values, BAD_INPUT)


@cards.command()
def fill(
    record: Annotated[Path, typer.Argument(help="What `python -m omnigrpo.core.cards` wrote.")],
    as_json: Json = False,
) -> int:
    """Fill a card's items from a library-only run's record, and report drift."""
    with Output(as_json) as output:
        from omnigrpo.flows import verify_commands

        values, text = verify_commands.fill(record)
        output.show(values, text)
    return _exit_code(values, FAILED)


@cards.command()
def generate(as_json: Json = False) -> None:
    """Write the support table and the JSON catalog from the cards."""
    with Output(as_json) as output:
        from omnigrpo.flows import verify_commands

        output.show(*verify_commands.generate())


def _exit_code(values: dict[str, Any], failure: int) -> int:
    if values["ok"]:
        return 0
    print(f"Error: {values['error']}", file=sys.stderr)
    return failure
