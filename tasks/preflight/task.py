"""Every flow's first task: refuse what cannot run, before a job starts."""

from collections.abc import Collection

from prefect import get_run_logger

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.tasks.decorators import task
from omnigrpo.tasks.preflight.clearance import reviewed
from omnigrpo.tasks.preflight.report import as_text
from omnigrpo.tasks.preflight.review import STAGES


@task("plan")
def plan(recipe: Recipe, stages: Collection[str] = STAGES) -> None:
    """A flow is refused only for what its own `stages` need."""
    get_run_logger().info("%s", as_text(reviewed(recipe, stages)))
