"""`omnigrpo cards check`: checks that each verification card is still true, and that the pages match."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import RANDOM_PREFIX
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.card import (
    WORKFLOWS,
    RecipeAsRun,
    Setup,
    VerificationCard,
    Verified,
    Workflow,
    read_card,
)
from omnigrpo.core.verification.checkout import CARDS, Checkout
from omnigrpo.core.verification.judging import metrics_problem
from omnigrpo.core.verification.pages import stale_pages
from omnigrpo.core.verification.setup import CPU, HARDWARE, changes_since, matches_hardware, verifying_command

_RATE_TOLERANCE = 0.0005  # metrics are rounded to five digits


@dataclass
class CardFindings:
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    verified_items: int = 0


def check_cards(checkout: Checkout) -> CardFindings:
    found, cards = CardFindings(), {}
    for name in checkout.card_names:
        try:
            cards[name] = card = read_card(checkout.card_file(name))
        except UserError as error:
            found.problems.append(str(error))
            continue
        found.problems += [f"{name}: {problem}" for problem in _coverage_problems(card)]
        for setup in card.setups:
            _check_setup(checkout, name, card, setup, found)
    if not checkout.card_names:
        found.problems.append(f"{checkout.root / CARDS} has no verification cards. Install omnigrpo again.")
    elif not checkout.has_docs:
        found.unchecked.append("The generated pages: an installed package has no docs.")
    elif len(cards) == len(checkout.card_names):
        found.problems += [
            f"{page} is not what the cards give. Run `omnigrpo cards generate`."
            for page in stale_pages(checkout)
        ]
    return found


def _coverage_problems(card: VerificationCard) -> Iterator[str]:
    for hardware in dict.fromkeys(setup.hardware for setup in card.setups.values()):
        own = [it for it in card.setups.values() if it.hardware == hardware and not it.random_weights]
        listed = {workflow for setup in own for workflow in setup.items}
        if hardware not in HARDWARE:
            yield f"The hardware {hardware} is unknown. Use one of: {', '.join(sorted(HARDWARE))}."
        elif own and (lacking := [workflow for workflow in WORKFLOWS if workflow not in listed]):
            yield f"{hardware} has no item for {', '.join(lacking)}. Add one, as unverified or unsupported."


def _check_setup(
    checkout: Checkout, card_name: str, card: VerificationCard, name: str, found: CardFindings
) -> None:
    setup, place = card.setups[name], f"{card_name} {name}"
    try:
        recipe = checkout.recipe(setup.recipe, setup.overrides)
    except UserError as error:
        found.problems.append(f"{place}: {error}")
        return
    source, wanted = recipe.model.source, "a random model" if setup.random_weights else card.model
    if not (source.startswith(RANDOM_PREFIX) if setup.random_weights else source == card.model):
        found.problems.append(f"{place}: its recipe trains {source}, not {wanted}.")
    if bool(recipe.cluster.gpus_per_node) == (setup.hardware == CPU):
        found.problems.append(f"{place}: its cluster.gpus_per_node does not suit {setup.hardware}.")
    command = verifying_command(card_name, name, setup)
    remedy = f"Run `{command}` and give its record to `omnigrpo cards fill`, or set `{{status: unverified}}`."
    for workflow, item in setup.verified.items():
        found.verified_items += 1
        problems = [*_metric_problems(workflow, item, setup)]
        if (ran := card.recipes.get(item.recipe)) is None:
            problems.append(f"The card has no {item.recipe} under `recipes`.")
        else:
            problems += _staleness(ran, item, recipe)
            if checkout.history == "full" or checkout.commit_date(item.commit):
                problems += _commit_problems(checkout, ran, item)
            else:
                why = "this clone is shallow" if checkout.history == "shallow" else "there is no git history"
                found.unchecked.append(f"{place} {workflow}: commit {item.commit[:12]}, as {why}.")
        if problems:
            found.problems.append(" ".join([f"{place} {workflow}:", *problems, remedy]))


def _metric_problems(workflow: Workflow, item: Verified, setup: Setup) -> Iterator[str]:
    if not matches_hardware(setup.hardware, item.device) or bool(item.gpus) == (setup.hardware == CPU):
        yield f"It ran on {item.device} with {item.gpus} GPUs, but the setup is for {setup.hardware}."
    if problem := metrics_problem(workflow, item.metrics):
        yield problem
    elif workflow in ("train", "long_context"):
        tokens, seconds = item.metrics["tokens_per_step"], item.metrics["step_seconds"]
        rate, devices = item.metrics["tokens_per_s_per_gpu"], max(item.gpus, 1)
        if seconds <= 0 or not math.isclose(rate * seconds * devices, tokens, rel_tol=_RATE_TOLERANCE):
            yield f"{rate} tokens/s/GPU is not {tokens} tokens in {seconds} s, shared by {devices}."


def _staleness(ran: RecipeAsRun, item: Verified, recipe: Recipe) -> Iterator[str]:
    if changes := changes_since(ran.convergence, recipe):
        yield f"Convergence settings have changed since it was verified: {'; '.join(changes)}."
    pinned = recipe.model.revision or ""
    if len(pinned) == len(item.model_revision) == 40 and pinned != item.model_revision:
        yield f"It ran model revision {item.model_revision}, not the recipe's."


def _commit_problems(checkout: Checkout, ran: RecipeAsRun, item: Verified) -> Iterator[str]:
    commit = f"commit {item.commit[:12]}"
    if (committed := checkout.commit_date(item.commit)) is None:
        yield f"Its {commit} is not in this branch's history."
        return
    if item.date < committed:
        yield f"Its date, {item.date}, is before its {commit} of {committed}."
    if (text := checkout.recipe_text(ran.name, item.commit)) is None:
        yield f"The recipe {ran.name} did not exist at its {commit}."
    elif changes := _changes_to(text, ran):
        yield f"The recipe at its {commit} is not what the card says ran: {'; '.join(changes)}."


def _changes_to(recipe_text: str, ran: RecipeAsRun) -> list[str]:
    """Compare the card's settings with the recipe at its commit, so that editing both does not pass."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"{ran.name}.yaml")).write_text(recipe_text, encoding="utf-8")
        try:
            return changes_since(ran.convergence, load_recipe(file, ran.overrides))
        except UserError as error:
            return [str(error).replace(f"{folder}/", "")]
