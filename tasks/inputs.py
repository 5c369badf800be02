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
from omnigrpo.core.rewards.custom import reward_snapshot
from omnigrpo.core.rewards.naming import by_portable_name
from omnigrpo.core.rewards.snapshot import Snapshot
from omnigrpo.infra.published import REGISTRY_SCHEME
from omnigrpo.infra.s3 import S3Remote
from omnigrpo.infra.secrets import redacted
from omnigrpo.tasks.sources import PublishedSource, find_moved_models, resolve_source


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with every revision pinned, so that jobs see what was hashed
    model: ModelSource
    data: dict[str, Any]
    rewards: dict[str, Any]  # the hash of each one's code
    reward_code: Snapshot | None = None

    @classmethod
    def resolve(cls, recipe: Recipe) -> "Inputs":
        if (known := _known.get()) and recipe in (known.recipe, known.portable):
            return known
        code, model = reward_snapshot(recipe.rewards), _resolve(recipe, recipe.model)
        _ = model.fingerprint  # taken now, as hashing the data may be slow
        pinned = recipe.model_copy(update={"model": model.settings, "data": pin_sources(recipe.data)})
        rewards = by_portable_name(recipe.rewards, {reward.name: reward.identity for reward in code.rewards})
        return cls(pinned, model, prepare_inputs(pinned, S3Remote()), rewards, code)

    @property
    def reward_sources(self) -> dict[str, str]:
        """The text of each of the rewards' files, fit to be stored: known secrets are hidden."""
        sources = self.reward_code.sources() if self.reward_code else {}
        return {name: redacted(text) for name, text in sources.items()}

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
    return _resolve(recipe, ModelSettings(**recipe.model.model_dump() | changed))


def _resolve(recipe: Recipe, settings: ModelSettings) -> ModelSource:
    if recipe.publish.uri and settings.source.startswith(REGISTRY_SCHEME):
        find_moved_models(recipe)
    return resolve_source(settings)
