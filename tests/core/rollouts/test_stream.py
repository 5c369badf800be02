"""How a stream deals groups to replicas. Each here is a real engine of its own."""

import pytest

from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.rollouts.engines.megatron import engine as megatron_engine
from omnigrpo.core.rollouts.engines.megatron.sizes import Capacity
from omnigrpo.core.rollouts.stream import ReplicatedEngine
from tests.support.engines import new_engine, unchanged_engine
from tests.support.models import OMNI
from tests.support.rollouts import assert_same_samples, requests

SAMPLING = Sampling(2, 48, ignore_stop=True)


class TwoReplicas(ReplicatedEngine):
    replica_count, context = 2, 512

    def __init__(self):
        self.replicas, self.given = [new_engine(OMNI, engine="megatron") for _ in range(2)], ([], [])

    def call_replicas(self, method, arguments):
        for given, own in zip(self.given, arguments, strict=True):
            given.extend(own[0] if method == "run_round" else ())
        return [getattr(it, method)(*own) for it, own in zip(self.replicas, arguments, strict=True)]


@pytest.mark.parametrize("long_one", [0, 1])
def test_a_replica_that_is_held_up_by_a_long_group_is_given_fewer(long_one, monkeypatch):
    prompt = requests(OMNI)[1].prompt
    batch = [Request(prompt, 10 * n, None if n == long_one else 6) for n in range(10)]
    alone = unchanged_engine("megatron").generate(batch, SAMPLING)
    monkeypatch.setattr(megatron_engine, "fitting_capacity", lambda *_: Capacity(slots=2, pages=20))
    assert_same_samples((engine := TwoReplicas()).generate(batch, SAMPLING), alone)
    assert [len(own) for own in engine.given] == ([8, 2] if long_one else [2, 8])
