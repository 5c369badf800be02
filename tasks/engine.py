"""Which generation engine a recipe's jobs will use, as far as can be known from here."""

from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.runtimes.choice import ray_address


def with_the_jobs_engine(recipe: Recipe) -> Recipe:
    """`auto` is settled where the job runs. Elsewhere is taken to have vLLM, as our image does."""
    cluster = recipe.cluster
    if is_local(cluster) or (cluster.runtime, cluster.slurm.container) == ("slurm", "none"):
        return recipe  # the jobs have this environment's packages
    engines = {"generation.engine": recipe.generation.engine, "evaluate.engine": recipe.evaluate.engine}
    return changed(recipe, {key: "vllm" for key, engine in engines.items() if engine == "auto"})


def is_local(cluster: ClusterSettings) -> bool:
    return cluster.runtime == "local" and not ray_address(cluster)
