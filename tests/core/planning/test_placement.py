"""The layout's rules, on described nodes. tests/infra/test_placement.py holds Ray to them."""

import subprocess
import sys
from itertools import batched

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnigrpo.core.errors import UserError
from omnigrpo.core.planning.placement import Node, NoRoomError, lay_out
from omnigrpo.core.recipes.demand import placement_problems, span
from omnigrpo.core.recipes.recipe import Recipe


def recipe(nodes, gpus=4, parallel=None, generation=None, **cluster):
    cluster |= {"nodes": nodes, "gpus_per_node": gpus}
    return Recipe(cluster=cluster, train={"parallel": parallel or {}}, generation=generation or {})


def nodes_in(domains, devices=4):
    """A letter for each node, in rank order; a dash is a node without a domain."""
    return [Node(f"{d}{n}", f"{d}{n}", devices, d.strip("-") or None, n) for n, d in enumerate(domains)][::-1]


def hosts(instance):
    return [place.node.name for place in instance.places]


def chosen(layout):
    return " ".join(node.name for node in layout.devices)


def test_a_span_counts_experts_and_context_but_not_stages():
    assert [span(tp=2, cp=2, ep=2), span(tp=8, ep=16), span(tp=2, ep=2, etp=2)] == [4, 16, 4]
    assert lay_out(recipe(4, parallel={"tp": 2, "pp": 8})).trainer.span == 2


@pytest.mark.parametrize(
    ("domains", "count", "segment_size", "expected", "nvls"),
    [
        ("ababab", 4, 2, "a0 a2 b1 b3", True),
        ("ababab", 4, None, "a0 a2 b1 b3", True),  # the span alone asks for pairs
        ("ababab", 6, None, "a0 a2 b1 b3 a4 b5", False),  # as far as it can
        ("aabbbb", 4, 2, "b2 b3 b4 b5", True),  # one domain, if one has room
        ("--aabb", 4, 2, "a2 a3 b4 b5", True),
        ("----", 4, 2, "-0 -1 -2 -3", False),  # no labels at all
    ],
)
def test_nodes_are_taken_in_whole_segments(domains, count, segment_size, expected, nvls):
    layout = lay_out(recipe(count, parallel={"ep": 8}, segment_size=segment_size), nodes_in(domains))
    assert (chosen(layout), layout.trainer.nvls) == (expected, nvls)


@pytest.mark.parametrize(
    ("domains", "keys", "said"),
    [
        ("aaab--", {"segment_size": 2}, "1 of the 2 segments"),
        ("aaa-", {"strict_topology": True}, "3 of the 4 nodes have a known"),
        ("----", {"segment_size": 2, "strict_topology": True}, "strict_topology"),
        ("aaa", {}, "3 of the 4 nodes"),
    ],
)
def test_a_constraint_is_never_dropped_to_make_room(domains, keys, said):
    with pytest.raises(NoRoomError, match=said):
        lay_out(recipe(4, **keys), nodes_in(domains))


def test_generation_is_laid_out_from_its_own_parallelism():
    wanted = recipe(3, parallel={"tp": 2}, generation={"colocated": False, "tp": 8})
    layout = lay_out(wanted, nodes_in("abcc"))
    assert hosts(layout.trainer) == ["a0"] * 4
    assert [(hosts(own), own.nvls) for own in layout.replicas] == [(["c2"] * 4 + ["c3"] * 4, True)]
    assert not lay_out(wanted, nodes_in("abc")).replicas[0].nvls


def test_a_roomy_domain_that_generation_needs_is_left_to_it():
    wanted = recipe(4, generation={"colocated": False, "tp": 8}, segment_size=1)
    assert chosen(lay_out(wanted, nodes_in("abcc"))) == "a0 b1 c2 c3"


def test_a_node_can_be_split_between_training_and_generation():
    layout = lay_out(recipe(1, gpus=8, generation={"colocated": False, "tp": 2, "replicas": 2}))
    devices = [[place.device for place in own.places] for own in (layout.trainer, *layout.replicas)]
    assert devices == [[0, 1, 2, 3], [4, 5], [6, 7]]


def test_cpu_ranks_and_their_replicas_are_spread_over_the_nodes():
    layout = lay_out(recipe(2, gpus=0, cpu_ranks=2, generation={"replicas": 2, "tp": 2}), nodes_in("--", 16))
    assert hosts(layout.trainer) == ["-0", "-1"]
    assert [hosts(own) for own in layout.replicas] == [["-0", "-0"], ["-1", "-1"]]
    assert layout.describe()[1] == "-1, node -1: trainer ranks [1], engine replicas [1]"


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        (recipe(1, generation={"colocated": False, "replicas": 4}), "none of 4 for training"),
        (recipe(3, gpus=0, cpu_ranks=2), "can use only 2"),
        (recipe(3, segment_size=2), "must divide training's 3 nodes"),
        (recipe(4, segment_size=2, generation={"colocated": False, "tp": 4}), "training's 3 nodes"),
        (recipe(1, generation={"tp": 8}), "must divide the 4 GPUs"),
        (recipe(3, generation={"tp": 3}), "or be a multiple of it"),
    ],
)
def test_a_request_that_no_cluster_could_meet_is_refused(wanted, said):
    assert said in " ".join(placement_problems(wanted))
    with pytest.raises(UserError, match=said):
        lay_out(wanted)


@given(
    st.text("abc-", min_size=4, max_size=12),
    st.sampled_from([1, 2, 4, 8]),
    st.booleans(),
    st.sampled_from([None, 1, 2]),
    st.randoms(),
)
def test_any_layout_uses_each_device_once_whatever_order_ray_lists_nodes_in(
    domains, tp, colocated, segment_size, random
):
    generation = {"colocated": colocated, "tp": tp, "replicas": 8 // tp}
    wanted, nodes = recipe(4, generation=generation, segment_size=segment_size), nodes_in(domains)
    try:
        layout = lay_out(wanted, nodes)
    except NoRoomError:
        assert segment_size
        return
    assert lay_out(wanted, random.sample(nodes, len(nodes))) == layout
    sampling = [place for own in layout.replicas for place in own.places]
    taken = sampling if colocated else [*layout.trainer.places, *sampling]
    assert len(taken) == len(set(taken)) == 16 and {len(own.places) for own in layout.replicas} == {tp}
    if segment_size and domains.strip("-"):
        for segment in batched(layout.trainer.places, 4 * segment_size):
            assert {place.node.domain for place in segment} in ({"a"}, {"b"}, {"c"})


def test_the_layout_loads_neither_torch_nor_ray():
    code = "import sys, omnigrpo.core.planning.placement; sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
