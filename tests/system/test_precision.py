"""Each low precision beside bf16 over fifty steps, and in the layouts that take many ranks."""

import functools

import numpy as np
import pytest
import torch

from omnigrpo.core.precision.formats import FORMATS
from tests.support.layouts import deepened
from tests.support.models import HYBRID, OMNI, converted, new_trainer, recorded_groups
from tests.support.precision import assert_exact_but_for_rounding, in_fp32, two_steps

pytestmark = pytest.mark.system
# The most that any step's loss may lie from bf16's, as a share of how far that falls.
BANDS = {"fp8": 0.15, "mxfp8": 0.15, "nvfp4": 0.4}


@functools.cache
def losses(model, precision, emulate):
    # On-policy, the plain loss is a constant. The importance weight makes it follow what has been learnt.
    keys = {"loss": {"importance_cap": 5}, "optimizer": {"lr": 1e-5}, "freeze": ["tower", "router"]}
    trainer = new_trainer(converted(model), precision=precision, emulate_precision=emulate, **keys)
    return np.array([trainer.train(recorded_groups(model), step)["loss"] for step in range(1, 51)])


@pytest.mark.parametrize(
    "emulate", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["emulated", "native"]
)
@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(
    "name", [OMNI, "random:tiny-qwen3-moe", "random:tiny-gpt-oss", "random:tiny-deepseek-v3"]
)
def test_the_loss_tracks_bf16s_and_differs_from_it(name, precision, emulate):
    if not emulate and torch.cuda.get_device_capability()[0] < FORMATS[precision].first_capability:
        pytest.skip(f"needs {FORMATS[precision].first_generation}")
    bf16 = losses(model := deepened(name), "bf16", False)
    fall = bf16[0] - bf16[-1]
    gaps = abs(losses(model, precision, emulate) - bf16) / fall
    print(f"{name}, {precision}: bf16 falls {fall:.3f}; gaps {gaps.mean():.1%}, and {gaps.max():.1%} at most")
    assert fall > 0.5
    assert gaps.max() < BANDS[precision]
    assert gaps.mean() > 0.005


@pytest.mark.parametrize(
    ("model", "precision", "ranks", "keys"),
    [
        (OMNI, "fp8", 8, {"parallel": {"tp": 8, "ep": 8}}),
        (OMNI, "mxfp8", 8, {"parallel": {"tp": 2, "pp": 2, "cp": 2, "ep": 2}, "recompute": True}),
        (OMNI, "nvfp4", 4, {"parallel": {"tp": 2, "ep": 4}}),
        (HYBRID, "fp8", 4, {"parallel": {"tp": 2, "cp": 2}}),
    ],
)
def test_a_layout_differs_from_fp32_only_by_rounding(model, precision, ranks, keys):
    assert_exact_but_for_rounding(model, ranks, precision=precision, **keys)
    rounded, exact = two_steps(model, ranks, precision=precision, **keys), in_fp32(model)
    assert 1.05 < rounded["metrics"][0]["tmpe"] < 2  # bf16's is 1.01
    assert 0.5 < rounded["metrics"][0]["grad_norm"] / exact["metrics"][0]["grad_norm"] < 2
