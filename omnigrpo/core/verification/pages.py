"""Generates from the verification cards the support table, the JSON catalog and a published model's copy."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.publishing.bundle import VERIFICATION
from omnigrpo.core.publishing.card import as_text
from omnigrpo.core.results.files import write_whole
from omnigrpo.core.verification.card import (
    FORMAT_VERSION,
    WORKFLOWS,
    Setup,
    Unsupported,
    VerificationCard,
    Verified,
    Workflow,
    read_card,
)
from omnigrpo.core.verification.checkout import CATALOG, SUPPORT_TABLE, Checkout
from omnigrpo.core.verification.setup import verifying_command

_MARKER = "<!-- The rest is generated from the verification cards by `omnigrpo cards generate`. -->"
_INTRODUCTION = f"""\
{_MARKER}

## Verification cards

Each model has a verification card. A *setup* is one recipe on one kind of hardware, and it has a status for \
each workflow that it covers. A workflow is **verified** only if a real run has passed it, and no setting \
that affects learning has changed since. An unverified workflow may work, but no such run is on record. \
A blank cell is covered by another setup.

Each setup lists the command that verifies it. That command writes a record of the run, which a maintainer \
adds to the card with `omnigrpo cards fill RECORD`. [Development](development.md) defines the workflows and \
their metrics, and [catalog.json](catalog.json) has the same data for scripts."""
# A published model's key hashes this text, so rewording it would publish every model again.
_PUBLISHED_HEADING = f"""
## Verification

What omnigrpo had verified for the base model. `{VERIFICATION}` has commands and figures."""


def write_pages(checkout: Checkout) -> list[str]:
    """Write the pages that are out of date, and return their names."""
    stale = stale_pages(checkout)
    for name, text in stale.items():
        write_whole(checkout.root / name, text)
    return list(stale)


def stale_pages(checkout: Checkout) -> dict[str, str]:
    """Return, by name, the right text of each page that differs from the cards."""
    cards = checkout.cards()
    sections = [_section(name, card) for name, card in cards.items()]
    files = {name: checkout.root / name for name in (SUPPORT_TABLE, CATALOG)}
    found = {
        name: file.read_text("utf-8", "replace") if file.is_file() else "" for name, file in files.items()
    }
    by_hand = found[SUPPORT_TABLE].partition(_MARKER)[0]
    pages = {SUPPORT_TABLE: by_hand + "\n\n".join([_INTRODUCTION, *sections]) + "\n", CATALOG: catalog(cards)}
    return {name: text for name, text in pages.items() if text != found[name]}


def catalog(cards: Mapping[str, VerificationCard]) -> str:
    entries = [
        {"name": name, **card.model_dump(include={"title", "model", "summary"}), "items": _items(name, card)}
        for name, card in cards.items()
    ]
    return json.dumps({"format_version": FORMAT_VERSION, "cards": entries}, indent=2) + "\n"


def for_published_model(
    checkout: Checkout, base_model: str, warn: Callable[[str], None]
) -> tuple[str, str | None]:
    """Return a section for the model card, and the base model's verification card as JSON, if it has one."""
    for name in checkout.card_names:
        try:
            card = read_card(checkout.card_file(name))
        except UserError as error:  # it must not cost a finished training its publication
            warn(f"The model is published without the verification card {name}. {error}")
            continue
        if card.model == base_model:
            reasons = [
                _unsupported(setup, f" on {as_text(setup.hardware)}") for setup in card.setups.values()
            ]
            parts = [_PUBLISHED_HEADING, _status_table(card), *dict.fromkeys(filter(None, reasons))]
            return "\n\n".join(parts) + "\n", catalog({name: card})
    return "", None


def _status_table(card: VerificationCard) -> str:
    header = ["Setup", "Hardware", *(_label(workflow) for workflow in WORKFLOWS)]
    rows = [
        [as_text(setup.title), as_text(setup.hardware), *(_status(setup, it) for it in WORKFLOWS)]
        for setup in card.setups.values()
    ]
    return _table(header, rows)


def _items(card_name: str, card: VerificationCard) -> list[dict[str, Any]]:
    return [
        {
            "workflow": workflow,
            "hardware": setup.hardware,
            "setup": name,
            **item.model_dump(mode="json"),
            **setup.model_dump(include={"note", "random_weights"}, exclude_defaults=True),
            "recipe": setup.recipe,
            "overrides": setup.overrides,
            "verify": None if isinstance(item, Unsupported) else verifying_command(card_name, name, setup),
        }
        for name, setup in card.setups.items()
        for workflow, item in setup.items.items()
    ]


def _section(card_name: str, card: VerificationCard) -> str:
    setups = card.setups.values()
    commands = [
        [as_text(setup.title), _recipe(setup), f"`{verifying_command(card_name, name, setup)}`"]
        for name, setup in card.setups.items()
    ]
    reasons = dict.fromkeys(line for setup in setups for line in _unsupported(setup).splitlines())
    parts = [
        f"### {as_text(card.title)}",
        f"`{card.model}`. {card.summary}",
        _status_table(card),
        _table(["Setup", "Recipe", "To verify it"], commands),
        "\n".join(reasons),
        *(run for setup in setups for run in _evidence(setup)),
    ]
    return "\n\n".join(filter(None, parts))


def _recipe(setup: Setup) -> str:
    changes = f", with `{'`, `'.join(setup.overrides)}`" if setup.overrides else ""
    return " ".join(f"`{setup.recipe}`{changes}. {setup.note}".split()).replace("|", r"\|")


def _unsupported(setup: Setup, where: str = "") -> str:
    return "\n".join(
        f"- {_label(workflow)} is unsupported{where}. {item.reason}"
        for workflow, item in setup.items.items()
        if isinstance(item, Unsupported)
    )


def _evidence(setup: Setup) -> list[str]:
    """Describe each run, with a table of the workflows that it verified."""
    by_run: dict[str, list[list[str]]] = {}
    for workflow, item in setup.verified.items():
        metrics = ", ".join(f"`{name}` {value}" for name, value in item.metrics.items())
        by_run.setdefault(_run_of(item), []).append([_label(workflow), metrics])
    title, header = as_text(setup.title), ["Workflow", "Metrics"]
    return [f"**{title}.** {run}\n\n{_table(header, rows)}" for run, rows in by_run.items()]


def _run_of(item: Verified) -> str:
    hardware = f"{item.gpus} × {item.device}" if item.gpus else "a CPU"
    image = f"in {item.image}" if item.image else "outside a container"
    return as_text(
        f"Verified on {item.date} at commit {item.commit[:12]} and model revision "
        f"{item.model_revision[:12]}, on {hardware}, {image}, with {item.software}."
    )


def _status(setup: Setup, workflow: Workflow) -> str:
    item, verified = setup.items.get(workflow), "**verified**" + " (random weights)" * setup.random_weights
    return "" if item is None else verified if isinstance(item, Verified) else item.status


def _label(workflow: str) -> str:
    return workflow.replace("_", " ").capitalize()


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
