"""Routes cross the driver as references."""

import numpy as np
import ray

from omnigrpo.core.groups import Completion
from omnigrpo.pipelines.workers.routes import share_routes


def test_stored_routes_travel_small_and_arrive_whole(ray_driver):
    random = np.random.default_rng(0)
    routes = [random.integers(0, 128, (tokens, 23, 6), np.uint8) for tokens in (3000, 1, 700)]
    shared = share_routes(tuple(Completion([5] * len(it), (), "stop", routed_experts=it) for it in routes))
    np.asarray(shared[0].routed_experts)  # what a rank has fetched is not sent on
    serialised = ray._private.worker.global_worker.get_serialization_context().serialize(shared)
    assert serialised.total_bytes < sum(it.nbytes for it in routes) / 20
    for completion, own in zip(ray.get(ray.put(shared)), routes, strict=True):
        np.testing.assert_array_equal(np.asarray(completion.routed_experts), own, strict=True)
