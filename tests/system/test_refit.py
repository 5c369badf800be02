"""A refit into two vLLM replicas on another Ray node, and that node's death."""

import pytest
import ray

from omnigrpo.pipelines.workers.worker_group import ActorError
from tests.support.nodes import added_nodes, kill_node
from tests.support.workers import check_refits, workers

pytestmark = pytest.mark.system


def test_a_refit_into_two_replicas_on_another_node_whose_death_then_fails_the_next_call(ray_driver):
    with (
        added_nodes(other={"num_cpus": 2}) as nodes,
        workers("generation.replicas=2", "cluster.nodes=2") as (engine, trainer),
    ):
        here = {
            group: set(group.on_ranks(lambda: ray.get_runtime_context().get_node_id()))
            for group in (engine, trainer)
        }
        assert len(engine.actors) == 2 and len(here[engine] | here[trainer]) == 2
        assert not here[engine] & here[trainer]
        check_refits(engine, trainer)

        kill_node(nodes["other"])
        with pytest.raises(ActorError, match=r"on \S+ \(127\.0\.0\.1\) died"):
            engine.refit(trainer.weights(trained_only=True), 3)
