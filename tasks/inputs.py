"""A recipe's inputs, pinned and checked in seconds, before any server or job starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from omnigrpo.core.data.inputs import prepare_inputs
from omnigrpo.core.data.source import pin_sources
from omnigrpo.core.models.source import ModelSource
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.custom import reward_identity
from omnigrpo.infra.s3 import S3Remote
from omnigrpo.tasks.sources import PublishedSource, resolve_source


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with every revision pinned, so that jobs see what was hashed
    model: ModelSource
    data: dict[str, Any]
    rewards: dict[str, Any]

    @classmethod
    def resolve(cls, recipe: Recipe) -> "Inputs":
        if (known := _known.get()) and recipe in (known.recipe, known.portable):
            return known
        model = resolve_source(recipe.model)
        pinned = recipe.model_copy(update={"model": model.settings, "data": pin_sources(recipe.data)})
        return cls(pinned, model, prepare_inputs(pinned, S3Remote()), reward_identity(recipe.rewards))

    @property
    def portable(self) -> Recipe:
        """The same, but naming a fetched model by its version or location rather than by our copy."""
        if not isinstance(self.model, PublishedSource):
            return self.recipe
        model = self.recipe.model.model_copy(update={"source": self.model.origin})
        return self.recipe.model_copy(update={"model": model})

    @contextmanager
    def remembered(self) -> Iterator[None]:
        """Inside, resolving this recipe again is free. Hashing a large data set takes minutes."""
        token = _known.set(self)
        try:
            yield
        finally:
            _known.reset(token)


_known: ContextVar[Inputs | None] = ContextVar("inputs", default=None)


def resolve_other_model(recipe: Recipe, model: str) -> ModelSource:
    """Any model, prompted as the recipe prompts its own."""
    own = model == recipe.model.source  # its revision belongs to it alone
    changed = {"source": model, "revision": recipe.model.revision if own else None}
    return resolve_source(ModelSettings(**recipe.model.model_dump() | changed))
