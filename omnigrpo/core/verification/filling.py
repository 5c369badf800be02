"""Judges a record, writes what it shows into its card, and says how the figures moved."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import digest
from omnigrpo.core.verification.card import (
    Card,
    Metrics,
    RecipeAsRun,
    Verified,
    Workflow,
    read_card,
    write_card,
)
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.metrics import gpus_of, metrics_of
from omnigrpo.core.verification.pages import write_pages
from omnigrpo.core.verification.record import Record
from omnigrpo.core.verification.settings import changes_since, require_the_setups
from omnigrpo.core.verification.setup import require_hardware, workflow_command

DRIFT = 0.05  # of the last figure
_NOISE = 1e-4  # losses and gaps this small differ by rounding alone


@dataclass(frozen=True)
class Drift:
    workflow: Workflow
    metric: str
    before: float
    after: float

    def __str__(self) -> str:
        share = f" ({(self.after - self.before) / abs(self.before):+.0%})" if self.before else ""
        return f"{self.workflow}: {self.metric} went from {self.before} to {self.after}{share}"


@dataclass
class Outcome:
    verified: dict[Workflow, Metrics] = field(default_factory=dict)
    refused: dict[Workflow, str] = field(default_factory=dict)
    drift: list[Drift] = field(default_factory=list)

    def values(self) -> dict[str, Any]:
        return {"ok": not self.refused, **asdict(self)}

    def lines(self) -> list[str]:
        return [
            *(f"Verified {workflow}: {_listed(metrics)}" for workflow, metrics in self.verified.items()),
            *(f"Drift in {drift}" for drift in self.drift),
            *(f"Not verified: {workflow}. {reason}" for workflow, reason in self.refused.items()),
        ]


def judge(record: Record, recipe: Recipe, workflows: list[Workflow]) -> Outcome:
    outcome = Outcome()
    for workflow in workflows:
        try:
            outcome.verified[workflow] = metrics_of(workflow, record, recipe)
        except UserError as refusal:
            outcome.refused[workflow] = str(refusal)
    return outcome


def fill_from_library(checkout: Checkout, record: Record) -> Outcome:
    """Such a record names no commit. It gets the one whose library is, file for file, what it ran."""
    setup = checkout.setup(record.card, record.setup)
    if not setup.library_only:
        raise UserError(
            f"Only the flow shows this setup. Run `omnigrpo verify {record.card} {record.setup}`."
        )
    recipe = checkout.recipe(record.recipe, record.overrides)
    require_the_setups(recipe, setup, checkout.recipe(setup.recipe, setup.overrides))
    commit = checkout.commit_with_library(record.library_hash)
    # The same code may have been committed only after it ran.
    date = max(record.date, checkout.commit_date(commit) or record.date)
    return fill(checkout, record.model_copy(update={"date": date}), recipe, commit)


def fill(checkout: Checkout, record: Record, recipe: Recipe, commit: str) -> Outcome:
    """An item that the record does not show stays as it was."""
    with FileLock(checkout.lock_file):
        card = read_card(file := checkout.card_file(record.card))
        setup = checkout.setup(record.card, record.setup)
        require_hardware(setup, record.device)
        if changes := changes_since(record.convergence, checkout.recipe(setup.recipe, setup.overrides)):
            raise UserError(f"The setup has changed since this run: {'; '.join(changes)}. Run it again.")
        outcome = judge(record, recipe, setup.verifiable)
        for workflow, metrics in outcome.verified.items():
            if last := setup.verified.get(workflow):
                outcome.drift += _drift(workflow, last.metrics, metrics)
        if outcome.verified:
            write_card(_with_items(card, record, outcome, commit, gpus_of(recipe)), file)
            write_pages(checkout)
    return outcome


def _with_items(card: Card, record: Record, outcome: Outcome, commit: str, gpus: int) -> Card:
    ran = RecipeAsRun(name=record.recipe, overrides=record.overrides, convergence=record.convergence)
    key, setup = f"{ran.name}-{digest(ran.model_dump())[:8]}", card.setups[record.setup]
    items = {
        workflow: Verified(
            status="verified",
            command=workflow_command(workflow, record, setup, card.model),
            recipe=key,
            commit=commit,
            gpus=gpus,
            metrics=metrics,
            **record.model_dump(include={"date", "model_revision", "image", "software", "device"}),
        )
        for workflow, metrics in outcome.verified.items()
    }
    setups = card.setups | {record.setup: setup.model_copy(update={"items": setup.items | items})}
    used = {item.recipe for it in setups.values() for item in it.verified.values()}
    recipes = {name: it for name, it in (card.recipes | {key: ran}).items() if name in used}
    return card.model_copy(update={"setups": setups, "recipes": recipes})


def _drift(workflow: Workflow, before: Metrics, after: Metrics) -> Iterator[Drift]:
    for name, value in after.items():
        if name in before and abs(value - before[name]) > max(DRIFT * abs(before[name]), _NOISE):
            yield Drift(workflow, name, before[name], value)


def _listed(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value}" for name, value in metrics.items())
