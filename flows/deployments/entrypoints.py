"""The flows that a worker starts. Each takes what the form gives, and does the work of its namesake."""

import contextlib
from collections.abc import Callable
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
    # A worker deletes the folder that a run starts in, and with it a model published to a relative path.
    home().mkdir(parents=True, exist_ok=True)
    with reporting_failure(recipe), contextlib.chdir(home()):
        return load_for_this_machine(recipe, overrides or [], changes)[0]


def _in_place_of(original: Flow[..., Summary]) -> Callable[[Callable[..., Summary]], Flow[..., Summary]]:
    return flow(name=original.name, description=original.description, on_crashed=[report_crash])


@_in_place_of(grpo.run)
def run(recipe: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.run.fn(resolve(recipe, changes, overrides))


@_in_place_of(grpo.convert)
def convert(recipe: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.convert.fn(resolve(recipe, changes, overrides))


@_in_place_of(grpo.prepare)
def prepare(recipe: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.prepare.fn(resolve(recipe, changes, overrides))


@_in_place_of(grpo.train)
def train(recipe: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.train.fn(resolve(recipe, changes, overrides))


@_in_place_of(grpo.export)
def export(recipe: str, checkpoint: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.export.fn(resolve(recipe, changes, overrides), checkpoint)


@_in_place_of(grpo.evaluate)
def evaluate(
    recipe: str,
    model: str | None = None,
    against: str | None = None,
    changes: Changes = None,
    overrides: Overrides = None,
) -> Summary:
    return grpo.evaluate.fn(resolve(recipe, changes, overrides), model, against)


@_in_place_of(grpo.publish)
def publish(recipe: str, model: str, changes: Changes = None, overrides: Overrides = None) -> Summary:
    return grpo.publish.fn(resolve(recipe, changes, overrides), model)
