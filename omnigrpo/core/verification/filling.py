"""`omnigrpo cards fill`: writes what a record verifies into its verification card, in a clone."""

import shlex

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.manifest import digest
from omnigrpo.core.verification.card import (
    RecipeAsRun,
    Setup,
    VerificationCard,
    Verified,
    Workflow,
    read_card,
    write_card,
)
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.judging import Judgement, gpus_used, judge
from omnigrpo.core.verification.pages import write_pages
from omnigrpo.core.verification.record import VerificationRecord
from omnigrpo.core.verification.setup import (
    TRAINING,
    Verification,
    changes_since,
    require_hardware,
    set_flags,
    verifying_command,
)


def fill_card(checkout: Checkout, record: VerificationRecord) -> Judgement:
    """Fill the items that the record verifies, and leave the others as they were."""
    with FileLock(checkout.lock_file):
        setup = checkout.setup(record.card, record.setup)
        recipe = checkout.recipe(record.recipe, record.overrides)
        verification = Verification(checkout, record.card, record.setup, setup, record.overrides, recipe)
        if not record.package_hash:
            verification.require_library_only()
        verification.require_the_setups_recipe()
        commit = _commit_that_ran(checkout, record)
        require_hardware(setup, record.device)
        if changes := changes_since(record.convergence, checkout.recipe(setup.recipe, setup.overrides)):
            raise UserError(f"The setup has changed since this run: {'; '.join(changes)}. Run it again.")
        # The same code may have been committed only after it ran.
        date = max(record.date, checkout.commit_date(commit) or record.date)
        record = record.model_copy(update={"commit": commit, "date": date, "gpus": gpus_used(record, recipe)})
        judgement = judge(record, verification, setup.metrics)
        if judgement.verified:
            file = checkout.card_file(record.card)
            write_card(_with_items(read_card(file), record, judgement), file)
            write_pages(checkout)
    return judgement


def _commit_that_ran(checkout: Checkout, record: VerificationRecord) -> str:
    """Find the commit whose code is, file for file, the code that the record ran."""
    if changed := record.uncommitted:
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        raise UserError(
            f"The record comes from a dirty tree, with changes to {', '.join(changed[:5])}{more}. "
            "Commit or stash them, and verify again."
        )
    return checkout.commit_with_code(*record.code, preferred=record.commit)


def _with_items(card: VerificationCard, record: VerificationRecord, judgement: Judgement) -> VerificationCard:
    ran = RecipeAsRun(name=record.recipe, overrides=record.overrides, convergence=record.convergence)
    key, setup = f"{ran.name}-{digest(ran.model_dump())[:8]}", card.setups[record.setup]
    run = record.model_dump(
        include={"commit", "date", "model_revision", "image", "software", "device", "gpus"}
    )
    items = {
        workflow: Verified(
            status="verified",
            command=_workflow_command(workflow, record, setup, card.model),
            recipe=key,
            metrics=metrics,
            **run,
        )
        for workflow, metrics in judgement.verified.items()
    }
    setups = card.setups | {record.setup: setup.model_copy(update={"items": setup.items | items})}
    used = {item.recipe for it in setups.values() for item in it.verified.values()}
    recipes = {name: it for name, it in (card.recipes | {key: ran}).items() if name in used}
    return card.model_copy(update={"setups": setups, "recipes": recipes})


def _workflow_command(workflow: Workflow, record: VerificationRecord, setup: Setup, model: str) -> str:
    """Return the command that a user types to repeat this workflow."""
    if setup.library_only:
        more = [override for override in record.overrides if override not in setup.overrides]
        return verifying_command(record.card, record.setup, setup, more)
    recipe = record.recipe + set_flags(record.overrides)
    if workflow in TRAINING or workflow == "evaluate":
        return f"omnigrpo {'evaluate' if workflow == 'evaluate' else 'train'} {recipe}"
    commands = [f"omnigrpo convert {shlex.quote(model)} --out checkpoint --recipe {recipe}"]
    if workflow in ("round_trip", "serve"):
        commands.append("omnigrpo export checkpoint --out model")
    return " && ".join([*commands, "vllm serve model"] if workflow == "serve" else commands)
