"""Every flow's first task: refuse what cannot run, before a job starts."""

from collections.abc import Collection

from prefect import task
from prefect.cache_policies import NO_CACHE

from omnigrpo.core.models.source import resolve_model
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.published import location
from omnigrpo.infra.runtimes.choice import check_can_sample
from omnigrpo.tasks.plans import evaluation_gpus, publish_root

STAGES = ("convert", "prepare", "train", "export", "evaluate", "publish")


@task(cache_policy=NO_CACHE, persist_result=False)
def plan(recipe: Recipe, stages: Collection[str] = STAGES) -> None:
    """A flow is refused only for what its own `stages` need."""
    if "publish" in stages:
        location(f"{publish_root(recipe)}/KEY").check_writable()
    if {"convert", "prepare"} & set(stages):
        resolve_model(recipe.model)
    if "train" in stages:
        check_can_sample(recipe.cluster, recipe.cluster.nodes, recipe.cluster.gpus_per_node)
    elif "evaluate" in stages:
        check_can_sample(recipe.cluster, 1, evaluation_gpus(recipe))
