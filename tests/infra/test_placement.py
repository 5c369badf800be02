"""Where Ray really puts things, on nodes with pretend GPUs and NVLink domains."""

import os
import threading
import time
from itertools import batched

import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.ray.placement import reserve
from omnigrpo.pipelines.workers.worker_group import ActorError, Worker, WorkerGroup
from tests.support.nodes import added_nodes, kill_node, wait_until


def recipe(*overrides):
    """TP8 and EP16 on 4 x 8 GPUs, with vLLM at TP2."""
    return load_recipe("omni-mmpr-4n8g", ["cluster.wait_seconds=60", "generation.engine=vllm", *overrides])


def on_nvl72(*overrides):
    return recipe("cluster.gpus_per_node=4", "train.parallel.tp=4", "train.parallel.ep=8", *overrides)


def apart_on_pairs(*overrides):
    """Six nodes of two GPUs: two train at TP2, and four hold two replicas of the Megatron engine."""
    training = ("cluster.nodes=6", "cluster.gpus_per_node=2", "train.parallel.tp=2", "train.parallel.ep=2")
    generation = ("engine=megatron", "colocated=false", "replicas=2", "tp=1")
    return recipe(*training, *(f"generation.{key}" for key in generation), *overrides)


class Cluster:
    def __init__(self, nodes):
        self.names = {node.node_id: name for name, node in nodes.items()}
        self.nodes = nodes

    def held(self):
        """By Ray's own account: the nodes of the one live group."""
        (group,) = [group for group in placement_group_table().values() if group["state"] != "REMOVED"]
        assert group["state"] == "CREATED"
        return [self.names[node] for _, node in sorted(group["bundles_to_node_id"].items())]

    def gpus(self, reservation, instance):
        """For each rank, the node that its actor is bound to and the GPU that CUDA would give it."""
        placements = reservation.placements(instance, [instance])
        nodes = [self.names[placement.options["scheduling_strategy"].node_id] for placement in placements]
        assert set(nodes) <= set(self.held())
        return [
            (node, own_gpu(variables(placement))) for node, placement in zip(nodes, placements, strict=True)
        ]

    def visit(self, reservation, instance, rank):
        """Start an actor in that rank's placement: its node, its GPU, the GPUs that it sees, and NVLS."""

        class Visitor:
            def look(self):
                return ray.get_runtime_context().get_node_id(), dict(os.environ)

        actor = (
            ray.remote(Visitor).options(**reservation.placements(instance, [instance])[rank].options).remote()
        )
        node, found = ray.get(actor.look.remote())
        nvls = found.get("NCCL_NVLS_ENABLE") != "0"
        return self.names[node], own_gpu(found), found["CUDA_VISIBLE_DEVICES"], nvls


def variables(placement):
    return placement.options["runtime_env"]["env_vars"]


def own_gpu(environment):
    return int(environment["CUDA_VISIBLE_DEVICES"].split(",")[int(environment["LOCAL_RANK"])])


def refusal(wanted):
    """Also checks that the wait was bounded and that nothing is left reserved."""
    groups, began = set(placement_group_table()), time.monotonic()
    with pytest.raises(UserError) as refused, reserve(wanted):
        pass
    assert wanted.cluster.wait_seconds <= time.monotonic() - began < 60
    assert {group["state"] for key, group in placement_group_table().items() if key not in groups} == {
        "REMOVED"
    }
    return str(refused.value)


class TestH100Nodes:
    @pytest.fixture(scope="class")
    def cluster(self, ray_driver):
        """Started out of order, and with a stranger among the neighbours."""
        ranks = {"third": 13, "far": 90, "first": 11, "fourth": 14, "second": 12}
        described = {
            name: {"num_cpus": 8, "num_gpus": 8, "resources": {"topo_rank": rank}}
            for name, rank in ranks.items()
        }
        with added_nodes(**described) as nodes:
            yield Cluster(nodes)

    def test_tp8_stays_inside_a_node_and_ep16_takes_neighbours(self, cluster):
        with reserve(recipe()) as reservation:
            trainer, replicas = reservation.layout.trainer, reservation.layout.replicas
            gpus = cluster.gpus(reservation, trainer)
            assert gpus == [
                (node, gpu) for node in ("first", "second", "third", "fourth") for gpu in range(8)
            ]
            assert [tuple(cluster.gpus(reservation, own)) for own in replicas] == list(batched(gpus, 2))
            # The experts' 16 GPUs are in two NVLink domains; a replica's two are in one.
            assert cluster.visit(reservation, trainer, 13) == ("second", 5, "0,1,2,3,4,5,6,7", False)
            assert cluster.visit(reservation, replicas[15], 1) == ("fourth", 7, "6,7", True)

    def test_a_bundle_larger_than_any_node_is_refused_with_what_is_needed_and_free(self, cluster):
        wait_until(lambda: ray.available_resources().get("GPU") == 40)
        message = refusal(recipe("cluster.nodes=2", "cluster.gpus_per_node=16", "cluster.wait_seconds=1"))
        assert "Needed: 2 x (16 GPUs and 16 CPUs on one node)" in message
        assert message.count("8 of 8 GPUs, 8 of 8 CPUs, no NVLink domain") == 5

    def test_a_run_that_is_short_of_cpus_is_refused_or_waits_until_they_are_free(self, cluster):
        pin = [{"ray.io/node-id": cluster.nodes["second"].node_id}]
        other_job = placement_group([{"CPU": 3}], bundle_label_selector=pin)
        assert other_job.wait(60)
        assert "8 of 8 GPUs, 5 of 8 CPUs" in refusal(recipe("cluster.nodes=5", "cluster.wait_seconds=2"))

        threading.Timer(2, remove_placement_group, [other_job]).start()
        with reserve(recipe("cluster.nodes=5")):
            assert cluster.held() == ["first", "second", "third", "fourth", "far"]

    def test_strict_mode_refuses_nodes_without_a_domain(self, cluster):
        message = refusal(recipe("cluster.strict_topology=true", "cluster.wait_seconds=2"))
        assert "strict_topology is on, and 0 of the 4 nodes" in message


def test_ranks_that_share_gpus_see_one_each_and_pose_as_hosts(ray_driver):
    shared = ["cluster.gpus_per_node=4", "cluster.share_gpus=true", "generation.tp=2"]
    with (
        added_nodes(only={"num_cpus": 4, "num_gpus": 4, "visible_gpus": "3,5,3,5"}),
        reserve(load_recipe("smoke", shared)) as reservation,
    ):
        trainer = reservation.layout.trainer
        ranks = [variables(placement) for placement in reservation.placements(trainer, [trainer])]
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["3", "5", "3", "5"]
    assert {rank["LOCAL_RANK"] for rank in ranks} == {"0"}
    assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 4


class TestInterleavedNvl72Domains:
    @pytest.fixture(scope="class")
    def cluster(self, ray_driver):
        """Rank order alternates between the domains. One node has only a label, as under KubeRay."""
        described = {
            name: {"resources": {f"nvlink_domain_{name[0]}": 1, "topo_rank": rank}}
            for rank, name in enumerate(["a1", "b1", "a2", "b2", "a3"], start=1)
        }
        described["b3"] = {"labels": {"nvidia.com/gpu.clique": "b"}}
        with added_nodes(
            **{name: own | {"num_cpus": 4, "num_gpus": 4} for name, own in described.items()}
        ) as nodes:
            yield Cluster(nodes)

    def test_each_segment_and_so_each_expert_group_is_in_one_domain(self, cluster):
        with reserve(on_nvl72("cluster.segment_size=2", "cluster.strict_topology=true")) as reservation:
            trainer = reservation.layout.trainer
            expected = [(node, gpu) for node in ("a1", "a2", "b1", "b2") for gpu in range(4)]
            assert cluster.gpus(reservation, trainer) == expected
            assert cluster.visit(reservation, trainer, 6) == ("a2", 2, "0,1,2,3", True)

    def test_segments_that_would_cross_domains_are_refused(self, cluster):
        wait_until(lambda: ray.available_resources().get("GPU") == 24)
        message = refusal(on_nvl72("cluster.nodes=6", "cluster.segment_size=2", "cluster.wait_seconds=1"))
        assert "2 of the 3 segments of 2 nodes" in message
        assert message.count("NVLink domain a") == message.count("NVLink domain b") == 3

    def test_generation_gets_segments_of_its_own_span_where_training_needs_none(self, cluster):
        # By training's span of one node, a replica would lie across the two domains.
        generation = ("generation.colocated=false", "generation.tp=8", "generation.replicas=2")
        with reserve(on_nvl72("cluster.nodes=6", "train.parallel.ep=4", *generation)) as reservation:
            trainer, replicas = reservation.layout.trainer, reservation.layout.replicas
            for own, nodes in zip((trainer, *replicas), ("a3 b3", "a1 a2", "b1 b2"), strict=True):
                assert cluster.gpus(reservation, own) == [(n, gpu) for n in nodes.split() for gpu in range(4)]
            assert cluster.visit(reservation, replicas[1], 5) == ("b2", 1, "0,1,2,3", True)

    @pytest.mark.parametrize("layout", ["generation.tp=4", "generation.ep=4"])
    def test_the_megatron_engine_is_placed_by_its_own_span_of_two_nodes_and_not_by_tp2(self, cluster, layout):
        wait_until(lambda: ray.available_resources().get("GPU") == 24)
        with reserve(apart_on_pairs(layout, "cluster.segment_size=1")) as reservation:
            trainer, replicas = reservation.layout.trainer, reservation.layout.replicas
            for own, nodes in zip((trainer, *replicas), ("a3 b3", "a1 a2", "b1 b2"), strict=True):
                assert [node for node, _ in cluster.gpus(reservation, own)] == sorted(2 * nodes.split())
            node, _, _, nvls = cluster.visit(reservation, replicas[1], 3)
            assert (node, nvls) == ("b2", True)

    def test_a_megatron_replica_is_not_split_over_the_domains_that_training_leaves(self, cluster):
        wait_until(lambda: ray.available_resources().get("GPU") == 24)
        message = refusal(
            apart_on_pairs("generation.tp=4", "cluster.segment_size=2", "cluster.wait_seconds=1")
        )
        assert "1 of the 2 segments of 2 nodes" in message

    def test_two_cpu_ranks_on_two_nodes_take_one_each_though_either_has_room_for_both(self, cluster):
        with reserve(load_recipe("smoke", ["cluster.nodes=2"])) as reservation:
            held, trainer = cluster.held(), reservation.layout.trainer
            assert len(set(held)) == 2
            placements = reservation.placements(trainer, [trainer])
            where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
            assert [
                cluster.names[ray.get(where.options(**placement.options).remote())]
                for placement in placements
            ] == held

    def test_an_actor_for_a_node_that_has_died_fails_rather_than_waits(self, cluster):
        with reserve(on_nvl72()) as reservation:
            trainer = reservation.layout.trainer
            placement = reservation.placements(trainer, [trainer])[-1]
            kill_node(cluster.nodes[cluster.names[placement.place.node.id]])
            with pytest.raises(ActorError, match=r"The last rank on .* died"):
                WorkerGroup(Worker, [placement], ["last rank"]).on_ranks(os.getpid)
