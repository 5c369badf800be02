"""`verify` and the `cards` commands. Only `verify` starts a server."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from omnigrpo.core.errors import UserError
from omnigrpo.flows.cli.options import Set, command
from omnigrpo.flows.cli.output import BAD_INPUT, FAILED, Report

app = typer.Typer()
cards = typer.Typer(help="Check and fill the verification cards, and write their pages.")
app.add_typer(cards, name="cards")


def _exit_code(failure: int, values: dict[str, Any], _as_json: bool) -> int:
    if values["ok"]:
        return 0
    print(f"Error: {values['error']}", file=sys.stderr)
    return failure


@command(app, runs_jobs=True)
def verify(
    card: Annotated[str, typer.Argument(help="A verification card from docs/support.md, such as smolvlm.")],
    setup: Annotated[str, typer.Argument(help="One of its setups, such as cpu.")],
    overrides: Set = None,
) -> Report:
    """Run a setup of a verification card, and write its record."""
    from omnigrpo.core.verification.checkout import Checkout
    from omnigrpo.core.verification.setup import Verification

    verification = Verification.of(Checkout(), card, setup, overrides or [])
    verification.require_the_flow()
    from omnigrpo.flows.cli.launch import flow_servers, preflight  # slow, so bad input is refused first
    from omnigrpo.tasks.preflight.review import FLOW_STAGES

    preflight(verification.recipe, FLOW_STAGES["train"])
    with flow_servers("omnigrpo.flows.verify"):
        from omnigrpo.flows.verify import verify as verify_flow

        summary = verify_flow(card, setup, overrides or [])
    return summary, "\n".join(summary.pop("report"))


@command(cards, exit_code=partial(_exit_code, BAD_INPUT))
def check() -> Report:
    """Check that the verification cards are still true, and the pages match."""
    from omnigrpo.core.verification.checkout import Checkout
    from omnigrpo.core.verification.checks import check_cards

    found = check_cards(Checkout())
    values = {"ok": not found.problems, **asdict(found)}
    verdict = f"The verification cards pass, with {found.verified_items} verified items."
    if found.problems:
        values["error"], verdict = "\n".join(found.problems), "The verification cards fail the check."
    return values, "\n".join([*(f"Unchecked: {text}" for text in found.unchecked), verdict])


@command(cards, exit_code=partial(_exit_code, FAILED))
def fill(record: Annotated[Path, typer.Argument(help="The record that a verification wrote.")]) -> Report:
    """Add a run's record to its verification card. This needs a clone."""
    from omnigrpo.core.verification.checkout import Checkout
    from omnigrpo.core.verification.filling import fill_card
    from omnigrpo.core.verification.record import read_record

    judgement = fill_card(Checkout(), read_record(record))
    values = judgement.values()
    if judgement.refused:
        values["error"] = f"The record does not verify {', '.join(judgement.refused)}."
    return values, "\n".join(judgement.lines())


@command(cards)
def generate() -> Report:
    """Write the support table and the JSON catalog from the verification cards."""
    from omnigrpo.core.verification.checkout import Checkout
    from omnigrpo.core.verification.pages import write_pages

    if not (checkout := Checkout()).has_docs:
        raise UserError("An installed package has no docs to write. Run this from a clone of omnigrpo.")
    written = write_pages(checkout)
    return {"written": written}, f"Wrote {' and '.join(written)}." if written else "The pages are up to date."
