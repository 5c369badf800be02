"""The flows that a worker starts. Registered deployments hold these names, so they must not change."""

import contextlib
import inspect
from typing import Any

from prefect import Flow

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows import grpo
from omnigrpo.flows.alerts import report_crash, reporting_failure
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.stages.inputs import load_for_this_machine

type Changes = dict[str, Any] | None
type Overrides = list[str] | None


def resolve(recipe: str, changes: Changes = None, overrides: Overrides = None) -> Recipe:
    """Load the recipe that a run form describes. Its relative paths are taken from OMNIGRPO_HOME."""
    # A worker deletes the folder that a run starts in, and with it a model published to a relative path.
    home().mkdir(parents=True, exist_ok=True)
    with reporting_failure(recipe), contextlib.chdir(home()):
        return load_for_this_machine(recipe, overrides or [], changes)[0]


def _for_the_form(original: Flow[..., Summary]) -> Flow[..., Summary]:
    """Return a flow like `original` that takes the arguments of `resolve` in place of a loaded recipe."""

    def start(recipe: str, changes: Changes = None, overrides: Overrides = None, **others: Any) -> Summary:
        return original.fn(resolve(recipe, changes, overrides), **others)

    # A deployment takes its parameters from the signature, and its entry point from the name.
    _, *others = inspect.signature(original.fn).parameters.values()
    parameters = [*inspect.signature(resolve).parameters.values()]
    parameters += [it.replace(kind=it.KEYWORD_ONLY) for it in others]
    start.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    start.__name__ = start.__qualname__ = original.fn.__name__
    return flow(name=original.name, description=original.description, on_crashed=[report_crash])(start)


run = _for_the_form(grpo.run)
convert = _for_the_form(grpo.convert)
prepare = _for_the_form(grpo.prepare)
sft = _for_the_form(grpo.sft)
train = _for_the_form(grpo.train)
export = _for_the_form(grpo.export)
evaluate = _for_the_form(grpo.evaluate)
publish = _for_the_form(grpo.publish)
