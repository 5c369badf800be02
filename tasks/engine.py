"""Which generation engine a recipe's jobs will use, as far as can be known from here."""

from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.runtimes.choice import ray_address


def with_the_jobs_engine(recipe: Recipe) -> Recipe:
    """`auto` is settled where the job runs. Elsewhere is taken to have vLLM, as our image does."""
    cluster = recipe.cluster
    has_our_packages = is_local(cluster) or (cluster.runtime, cluster.slurm.container) == ("slurm", "none")
    if has_our_packages or recipe.generation.engine != "auto":
        return recipe
    return changed(recipe, {"generation.engine": "vllm"})


def is_local(cluster: ClusterSettings) -> bool:
    return cluster.runtime == "local" and not ray_address(cluster)
