"""DeepEP's kernels need GPUs. All that is between them and our router and experts runs here."""

import functools
import pickle

import numpy as np
import pytest
from megatron.core.transformer.moe import fused_a2a

from omnigrpo.core.errors import UserError
from omnigrpo.core.layers.moe.dispatchers import dispatcher_config
from omnigrpo.core.recipes.train import TrainSettings
from tests.support.flex import train_with_deep_ep
from tests.support.models import OMNI, converted, recorded_groups
from tests.support.ranks import on_ranks

# The two ranks' rows differ in length, and the router is trained, so its weights' gradients must come back.
KEYS = {"parallel": {"ep": 2}, "freeze": [], "recompute": True, "optimizer": {"lr": 1e-4, "eps": 1e-6}}


@functools.cache
def trained(dispatcher):
    arguments = converted(OMNI).folder, pickle.dumps(recorded_groups(OMNI)), [1]
    return on_ranks(2, train_with_deep_ep, *arguments, dispatcher=dispatcher, **KEYS)[0]


@pytest.mark.parametrize(("dispatcher", "buffer"), [("deepep", "Buffer"), ("hybridep", "HybridEPBuffer")])
def test_flex_trains_as_our_exchange_does(dispatcher, buffer):
    flex, ours = trained(dispatcher), trained("alltoall")
    assert (flex["buffers"], ours["buffers"]) == ([buffer], [])
    for name in ("tmpe", "grad_norm"):
        assert flex["metrics"][0][name] == pytest.approx(ours["metrics"][0][name], rel=1e-5)
    for name, weight in ours["weights"].items():
        np.testing.assert_allclose(flex["weights"][name], weight, atol=2e-5, err_msg=name)


@pytest.mark.skipif(fused_a2a.HAVE_DEEP_EP, reason="DeepEP is installed")
@pytest.mark.parametrize("dispatcher", ["deepep", "hybridep"])
def test_without_the_package_it_is_refused_unless_no_token_travels(dispatcher):
    with pytest.raises(UserError, match=f"train.dispatcher is {dispatcher}, but deep_ep"):
        dispatcher_config(TrainSettings(dispatcher=dispatcher, parallel={"ep": 2}))
    assert dispatcher_config(TrainSettings(dispatcher=dispatcher)) == dispatcher_config(TrainSettings())
