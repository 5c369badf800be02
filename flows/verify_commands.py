"""`verify` and the `cards` commands. Only `verify` starts a server."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.checks import check_cards
from omnigrpo.core.verification.filling import fill_from_library
from omnigrpo.core.verification.pages import write_pages
from omnigrpo.core.verification.record import read_record
from omnigrpo.core.verification.setup import Verification
from omnigrpo.flows.process import Report

FLOW = "omnigrpo.flows.verify"


def verify(card: str, setup: str, overrides: Sequence[str]) -> Report:
    verification = Verification.of(checkout := Checkout(), card, setup, overrides)
    verification.require_the_flow()
    checkout.clean_commit()
    from omnigrpo.flows.recipe_commands import call_flow  # slow
    from omnigrpo.tasks.preflight.clearance import TRAINING, clear

    clear(verification.recipe, TRAINING)
    summary = call_flow(FLOW, "verify", card, setup, list(overrides))
    return summary, "\n".join([*summary.pop("report"), "Commit the card and its pages to keep this."])


def check() -> Report:
    found = check_cards(Checkout())
    values = {"ok": not found.problems, **asdict(found)}
    lines = [f"Unchecked: {text}" for text in found.unchecked]
    if found.problems:
        return values | {"error": "\n".join(found.problems)}, "\n".join([*lines, "The cards do not hold."])
    return values, "\n".join([*lines, f"The cards hold, with {found.verified_items} verified items."])


def fill(record: Path) -> Report:
    outcome = fill_from_library(Checkout(), read_record(record))
    failure = {"error": f"The record does not show {', '.join(outcome.refused)}."} if outcome.refused else {}
    return outcome.values() | failure, "\n".join(outcome.lines())


def generate() -> Report:
    if not (checkout := Checkout()).has_docs:
        raise UserError("An installed package has no docs to write. Run this from a clone of omnigrpo.")
    written = write_pages(checkout)
    return {"written": written}, f"Wrote {' and '.join(written)}." if written else "The pages are up to date."
