"""Reviewing a recipe once. The command line does it before any server starts, and a worker's flow later."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.tasks.preflight.review import Review, require_runnable

# The stages of the flows that the command line starts, besides the whole one.
TRAINING = ("convert", "prepare", "train")
EVALUATION = ("prepare", "evaluate")
PUBLISHING = ("publish",)


@dataclass(frozen=True)
class Clearance:
    review: Review
    stages: frozenset[str]

    @contextmanager
    def covering(self, recipe: Recipe) -> Iterator[None]:
        """Inside, `reviewed` gives this review for `recipe`: the same one, perhaps pinned."""
        token = _given.set((recipe, self))
        try:
            yield
        finally:
            _given.reset(token)


_given: ContextVar[tuple[Recipe, Clearance] | None] = ContextVar("clearance", default=None)


def clear(recipe: Recipe, stages: Collection[str]) -> Clearance:
    review = require_runnable(recipe, stages)
    for warning in review.found.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return Clearance(review, frozenset(stages))


def reviewed(recipe: Recipe, stages: Collection[str]) -> Review:
    """Refuses a recipe that cannot run these stages."""
    covered, clearance = _given.get() or (None, None)
    if clearance and covered == recipe and clearance.stages == set(stages):
        return clearance.review
    return require_runnable(recipe, stages)
