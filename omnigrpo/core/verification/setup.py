"""One setup about to be verified: its recipe, and the commands that stand for it."""

import datetime
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GPUS, find_gpu
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.card import Setup, Workflow
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.record import Record
from omnigrpo.core.verification.settings import convergence_of, require_the_setups

CPU = "CPU"
HARDWARE = {CPU, *GPUS, *(gpu.architecture for gpu in GPUS.values())}
TRAINING: tuple[Workflow, ...] = ("train", "resume", "long_context")
# These name a site's hosts, accounts and folders, which are no part of a card.
_OF_THE_SITE = re.compile(r"\s*(publish|cluster\s*=|cluster\.(address|container|slurm|kuberay))")


@dataclass(frozen=True)
class Verification:
    checkout: Checkout
    card: str
    name: str
    setup: Setup
    overrides: list[str]  # the setup's, then the user's
    recipe: Recipe

    @classmethod
    def of(cls, checkout: Checkout, card: str, name: str, more: Sequence[str] = ()) -> Self:
        setup = checkout.setup(card, name)
        # Under a name of its own, it meets neither the recipe's experiment nor its champion.
        own = setup.overrides if setup.library_only else [*setup.overrides, f"name=verify-{card}"]
        overrides = [*own, *more]
        return cls(checkout, card, name, setup, overrides, checkout.recipe(setup.recipe, overrides))

    def require_the_setups_recipe(self) -> None:
        planned = self.checkout.recipe(self.setup.recipe, self.setup.overrides)
        require_the_setups(self.recipe, self.setup, planned)

    def require_the_flow(self) -> None:
        if self.setup.library_only:
            raise UserError(
                f"This setup runs without the flow: `{verifying_command(self.card, self.name, self.setup)}`, "
                "then `omnigrpo cards fill record.json`."
            )
        self.require_the_setups_recipe()

    def wanted(self, *workflows: Workflow) -> list[Workflow]:
        return [workflow for workflow in workflows if workflow in self.setup.verifiable]

    def begin_record(self, model: ModelSource) -> Record:
        return Record(
            card=self.card,
            setup=self.name,
            recipe=self.setup.recipe,
            overrides=[it for it in self.overrides if not _OF_THE_SITE.match(it)],
            convergence=convergence_of(self.recipe),
            library_hash=self.checkout.library_hash(),
            date=datetime.datetime.now(datetime.UTC).date(),
            model_revision=model.identity.rpartition("@")[2],
        )


def is_of(hardware: str, device: str) -> bool:
    gpu = find_gpu(device)
    return hardware in (gpu.name, gpu.architecture) if gpu else hardware == device == CPU


def require_hardware(setup: Setup, device: str) -> None:
    if not is_of(setup.hardware, device):
        raise UserError(
            f"This setup is for {setup.hardware}, and the device is {device or 'unknown'}. "
            "Run it on that hardware, or add a setup for yours to the card."
        )


def verifying_command(card: str, name: str, setup: Setup, more: Sequence[str] = ()) -> str:
    if setup.library_only:
        return f"python -m omnigrpo.core.cards {card} {name}{_flags(more)} --out record.json"
    return f"omnigrpo verify {card} {name}{_flags(more)}"


def workflow_command(workflow: Workflow, record: Record, setup: Setup, model: str) -> str:
    """What a user types to do what the verification did."""
    if setup.library_only:
        more = [override for override in record.overrides if override not in setup.overrides]
        return verifying_command(record.card, record.setup, setup, more)
    recipe = record.recipe + _flags(record.overrides)
    if workflow in TRAINING or workflow == "evaluate":
        return f"omnigrpo {'evaluate' if workflow == 'evaluate' else 'train'} {recipe}"
    commands = [f"omnigrpo convert {shlex.quote(model)} --out checkpoint --recipe {recipe}"]
    if workflow in ("round_trip", "serve"):
        commands.append("omnigrpo export checkpoint --out model")
    return " && ".join([*commands, "vllm serve model"] if workflow == "serve" else commands)


def _flags(overrides: Sequence[str]) -> str:
    return "".join(f" --set {shlex.quote(override)}" for override in overrides)
