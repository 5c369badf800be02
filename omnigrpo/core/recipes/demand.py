"""Works out the nodes and devices that a recipe needs, and finds requests that no cluster could meet."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from omnigrpo.core.recipes.recipe import Recipe


def span(tp: int, cp: int = 1, ep: int = 1, etp: int = 1) -> int:
    """Count the neighbouring ranks that exchange activations in every layer. Pipeline stages do not."""
    return max(tp * cp, etp * ep)


@dataclass(frozen=True)
class Demand:
    recipe: Recipe

    @property
    def devices_by_node(self) -> list[int]:
        """The GPUs that each node gives, or its even share of the CPU processes, largest first."""
        cluster = self.recipe.cluster
        each, extra = divmod(self.recipe.trainer_ranks + self.recipe.generation.own_devices, cluster.nodes)
        return [each + (index < extra) for index in range(cluster.nodes)]

    @property
    def trainer_nodes(self) -> int:
        """The number of nodes with trainer ranks. The last may also hold non-colocated replicas."""
        return 1 + sum(total < self.recipe.trainer_ranks for total in accumulate(self.devices_by_node))

    @property
    def trainer_span(self) -> int:
        parallel = self.recipe.train.parallel
        return span(parallel.tp, parallel.cp, parallel.ep)

    @property
    def replica_span(self) -> int:
        """The `span` of an engine replica, from generation's own parallelism and never training's."""
        return span(self.recipe.generation.tp, ep=self.recipe.generation.ep)


def placement_problems(recipe: Recipe) -> list[str]:
    """List why no cluster could place the recipe, with remedies. The model's sizes are not checked."""
    cluster, own = recipe.cluster, recipe.generation.own_devices
    if recipe.trainer_ranks < 1:
        return [
            f"Generation takes {own} GPUs of its own (generation.replicas x {_size_key(recipe)}), which "
            f"leaves none of {cluster.nodes * cluster.gpus_per_node} for training. Lower them, or add nodes."
        ]
    if recipe.trainer_ranks + own < cluster.nodes:
        return [
            f"cluster.nodes is {cluster.nodes}, but the run can use only {recipe.trainer_ranks + own}. "
            "Lower it, or raise cluster.cpu_ranks."
        ]
    return list(_divisibility_problems(Demand(recipe)))


def _divisibility_problems(demand: Demand) -> Iterator[str]:
    recipe = demand.recipe
    cluster, size, key = recipe.cluster, recipe.generation.replica_size, _size_key(recipe)
    if cluster.segment_size and demand.trainer_nodes % cluster.segment_size:
        yield (
            f"cluster.segment_size ({cluster.segment_size}) must divide training's "
            f"{demand.trainer_nodes} nodes. Change one of them."
        )
    if not (gpus := cluster.gpus_per_node) or recipe.generation.shares_weights:
        return
    if recipe.generation.colocated and recipe.trainer_ranks % size:
        yield f"{key} ({size}) must divide the {recipe.trainer_ranks} GPUs. Lower it."
    elif cluster.nodes > 1 and gpus % size and size % gpus:
        yield (
            f"{key} ({size}) must divide cluster.gpus_per_node ({gpus}) or be a multiple of it, "
            "so that a replica has as many GPUs on each of its nodes. Change it."
        )


def _size_key(recipe: Recipe) -> str:
    return "generation.ep" if recipe.generation.ep > recipe.generation.tp else "generation.tp"
