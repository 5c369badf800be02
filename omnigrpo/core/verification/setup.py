"""A setup's recipe, its hardware and its command, and whether a recipe still matches it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GPUS, find_gpu
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.section import Section
from omnigrpo.core.verification.card import Setup, Workflow
from omnigrpo.core.verification.checkout import Checkout

CPU = "CPU"
HARDWARE = {CPU, *GPUS, *(gpu.architecture for gpu in GPUS.values())}
TRAINING: tuple[Workflow, ...] = ("train", "resume", "long_context")


@dataclass(frozen=True)
class Verification:
    """One setup of a verification card, with the recipe that a run of it uses."""

    checkout: Checkout
    card: str
    name: str
    setup: Setup
    overrides: list[str]  # the setup's, then the user's
    recipe: Recipe

    @classmethod
    def of(cls, checkout: Checkout, card: str, name: str, more: Sequence[str] = ()) -> Self:
        setup = checkout.setup(card, name)
        # A name of its own keeps the run out of the recipe's MLflow experiment and away from its champion.
        own = setup.overrides if setup.library_only else [*setup.overrides, f"name=verify-{card}"]
        overrides = [*own, *more]
        return cls(checkout, card, name, setup, overrides, checkout.recipe(setup.recipe, overrides))

    def require_the_setups_recipe(self) -> None:
        """Refuse overrides of a convergence key, or of a key that the setup is there to verify."""
        planned = self.checkout.recipe(self.setup.recipe, self.setup.overrides)
        own = {override.partition("=")[0].strip() for override in self.setup.overrides} - {"cluster.image"}
        wanted = {key: value for key, tag, value in _keys(planned) if tag == "convergence" or key in own}
        if changed := [key for key, _, value in _keys(self.recipe) if wanted.get(key, value) != value]:
            raise UserError(
                f"With another {', '.join(changed)} this is not the card's setup. Set only execution keys "
                "that the setup leaves alone, or add a setup to the verification card."
            )

    def require_the_flow(self) -> None:
        if self.setup.library_only:
            command = verifying_command(self.card, self.name, self.setup)
            raise UserError(f"This setup runs without the flow. Run `{command}`.")
        self.require_the_setups_recipe()

    def require_library_only(self) -> None:
        if not self.setup.library_only:
            raise UserError(f"This setup needs the flow. Run `omnigrpo verify {self.card} {self.name}`.")

    def wanted(self, *workflows: Workflow) -> list[Workflow]:
        return [workflow for workflow in workflows if workflow in self.setup.verifiable]


def gpus_of(recipe: Recipe) -> int:
    return recipe.cluster.nodes * recipe.cluster.gpus_per_node


def matches_hardware(hardware: str, device: str) -> bool:
    gpu = find_gpu(device)
    return hardware in (gpu.name, gpu.architecture) if gpu else hardware == device == CPU


def require_hardware(setup: Setup, device: str) -> None:
    if not matches_hardware(setup.hardware, device):
        raise UserError(
            f"This setup is for {setup.hardware}, and the device is {device or 'unknown'}. "
            "Run it on that hardware, or add a setup for yours to the verification card."
        )


def verifying_command(card: str, name: str, setup: Setup, more: Sequence[str] = ()) -> str:
    if setup.library_only:
        return f"python -m omnigrpo.core.cards {card} {name}{set_flags(more)} --out record.json"
    return f"omnigrpo verify {card} {name}{set_flags(more)}"


def set_flags(overrides: Sequence[str]) -> str:
    return "".join(f" --set {shlex.quote(override)}" for override in overrides)


def convergence_of(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, tag, value in _keys(recipe) if tag == "convergence"}


def changes_since(then: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """List the convergence keys that differ from `then`. A key added since counts as having its default."""
    before = convergence_of(Recipe()) | dict(then)
    return [
        f"{key} from {before[key]} to {value}"
        for key, value in convergence_of(recipe).items()
        if before[key] != value
    ]


def _keys(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each dotted key with its tag and its JSON value."""
    dumped = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), Section):
            yield from _keys(value, f"{prefix}{name}.")
        elif isinstance(field.json_schema_extra, dict):
            yield prefix + name, field.json_schema_extra["tag"], dumped[name]
