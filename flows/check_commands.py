"""The commands that check a recipe and its cluster. A report that is not `ok` is still shown whole."""

from collections.abc import Sequence
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.flows.process import Report
from omnigrpo.tasks.review import report
from omnigrpo.tasks.review.review import STAGES, review

ANSWER_SECONDS = 6  # for the hub, buckets and the runtime, so that the whole takes under ten


def plan(name: str, overrides: Sequence[str]) -> Report:
    try:
        recipe = load_recipe(name, overrides)
    except UserError as error:
        return _unreadable(error, gpus=None, memory_gib_per_gpu=None)
    result = review(recipe, STAGES, ANSWER_SECONDS)
    return report.as_values(result), report.as_text(result)


def _unreadable(error: UserError, **values: Any) -> Report:
    """A recipe's error lists its problems under a first line."""
    first, *listed = str(error).split("\n  - ")
    return {"ok": False, "problems": listed or [first], **values}, str(error)
