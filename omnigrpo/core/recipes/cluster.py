"""The `cluster` section: where the stages run."""

from typing import Literal

from omnigrpo.core.recipes.section import Section, execution


class ClusterSettings(Section):
    runtime: Literal["local", "ray"] = execution(
        "local", "`local` starts Ray on this machine unless an address is set; `ray` requires an address."
    )
    address: str | None = execution(
        None, "An existing Ray cluster, such as `http://head:8265`. RAY_ADDRESS comes before it."
    )
    nodes: int = execution(1, "Nodes to train on.", ge=1)
    gpus_per_node: int = execution(0, "GPUs on each node; 0 trains on CPUs.", ge=0)
    cpu_ranks: int = execution(1, "Trainer processes, when there are no GPUs.", ge=1)

    @property
    def world_size(self) -> int:
        return self.nodes * self.gpus_per_node or self.cpu_ranks
