"""What is generated from the cards: the support table, the JSON catalog, and a published model's copy."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omnigrpo.core.publishing.bundle import VERIFICATION
from omnigrpo.core.publishing.card import as_text
from omnigrpo.core.results.files import write_whole
from omnigrpo.core.verification.card import (
    FORMAT_VERSION,
    WORKFLOWS,
    Card,
    Setup,
    Unsupported,
    Verified,
    Workflow,
)
from omnigrpo.core.verification.checkout import CATALOG, SUPPORT_TABLE, Checkout
from omnigrpo.core.verification.setup import verifying_command

_INTRODUCTION = """\
# What has been verified

<!-- Generated from the cards by `omnigrpo cards generate`. -->

An item is **verified** only if a real run has shown it, and its recipe still learns the same way. \
An unverified one may work, but no such run is on record. A blank is left to another setup. \
[Verification cards](cards.md) defines the workflows and figures, and [catalog.json](catalog.json) \
has the same for scripts. Each setup lists the command that verifies it; \
where that writes a record, `omnigrpo cards fill record.json` takes it in."""


def write_pages(checkout: Checkout) -> list[str]:
    """Returns the pages that changed."""
    stale = stale_pages(checkout)
    for name, text in stale.items():
        write_whole(checkout.root / name, text)
    return list(stale)


def stale_pages(checkout: Checkout) -> dict[str, str]:
    """By name, what each page that differs from the cards should hold."""
    cards = checkout.cards()
    sections = [_section(name, card) for name, card in cards.items()]
    pages = {SUPPORT_TABLE: "\n\n".join([_INTRODUCTION, *sections]) + "\n", CATALOG: catalog(cards)}
    return {
        name: text
        for name, text in pages.items()
        if not (file := checkout.root / name).is_file() or file.read_text("utf-8", "replace") != text
    }


def catalog(cards: Mapping[str, Card]) -> str:
    entries = [
        {"name": name, **card.model_dump(include={"title", "model", "summary"}), "items": _items(name, card)}
        for name, card in cards.items()
    ]
    return json.dumps({"format_version": FORMAT_VERSION, "cards": entries}, indent=2) + "\n"


def for_published_model(checkout: Checkout, base_model: str) -> tuple[str, str | None]:
    """A section for its README, and its base model's card in the catalog's format, if it has one."""
    for name, card in checkout.cards().items():
        if card.model == base_model:
            text = (
                f"What omnigrpo had verified for the base model. `{VERIFICATION}` has commands and figures."
            )
            reasons = [
                _unsupported(setup, f" on {as_text(setup.hardware)}") for setup in card.setups.values()
            ]
            parts = ["\n## Verification", text, _status_table(card), *dict.fromkeys(filter(None, reasons))]
            return "\n\n".join(parts) + "\n", catalog({name: card})
    return "", None


def _status_table(card: Card) -> str:
    header = ["Setup", "Hardware", *(_label(workflow) for workflow in WORKFLOWS)]
    rows = [
        [as_text(setup.title), as_text(setup.hardware), *(_status(setup, it) for it in WORKFLOWS)]
        for setup in card.setups.values()
    ]
    return _table(header, rows)


def _items(card_name: str, card: Card) -> list[dict[str, Any]]:
    return [
        {
            "workflow": workflow,
            "hardware": setup.hardware,
            "setup": name,
            **item.model_dump(mode="json"),
            **({"note": setup.note} if setup.note else {}),
            "recipe": setup.recipe,
            "overrides": setup.overrides,
            "verify": None if isinstance(item, Unsupported) else verifying_command(card_name, name, setup),
        }
        for name, setup in card.setups.items()
        for workflow, item in setup.items.items()
    ]


def _section(card_name: str, card: Card) -> str:
    parts = [f"## {as_text(card.title)}", f"`{card.model}`. {card.summary}", _status_table(card)]
    for name, setup in card.setups.items():
        changes = f", with `{'`, `'.join(setup.overrides)}`" if setup.overrides else ""
        parts += [
            f"### {as_text(card.title)}: {as_text(setup.title)}",
            f"The recipe `{setup.recipe}`{changes}. {setup.note}".strip(),
            f"```sh\n{verifying_command(card_name, name, setup)}\n```",
            *_evidence(setup),
            _unsupported(setup),
        ]
    return "\n\n".join(filter(None, parts))


def _unsupported(setup: Setup, where: str = "") -> str:
    return "\n".join(
        f"- {_label(workflow)} is unsupported{where}. {item.reason}"
        for workflow, item in setup.items.items()
        if isinstance(item, Unsupported)
    )


def _evidence(setup: Setup) -> list[str]:
    """Items that one run showed stand together."""
    by_run: dict[str, list[list[str]]] = {}
    for workflow, item in setup.verified.items():
        figures = ", ".join(f"`{name}` {value}" for name, value in item.metrics.items())
        by_run.setdefault(_run_of(item), []).append([_label(workflow), figures])
    return [f"{run}\n\n{_table(['Workflow', 'Figures'], rows)}" for run, rows in by_run.items()]


def _run_of(item: Verified) -> str:
    hardware = f"{item.gpus} × {item.device}" if item.gpus else "a CPU"
    image = f"in {item.image}" if item.image else "outside a container"
    return as_text(
        f"Verified on {item.date} at commit {item.commit[:12]} and model revision "
        f"{item.model_revision[:12]}, on {hardware}, {image}, with {item.software}."
    )


def _status(setup: Setup, workflow: Workflow) -> str:
    item = setup.items.get(workflow)
    return "" if item is None else "**verified**" if isinstance(item, Verified) else item.status


def _label(workflow: str) -> str:
    return workflow.replace("_", " ").capitalize()


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
