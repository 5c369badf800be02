"""Checking the low-precision layers in a parallel layout.

Layouts add in different orders, which tips roundings and then routes, so their real steps differ by tenths.
With the rounding taken out, the same layers must give fp32's numbers.
"""

import functools
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.quantisers import Quantised
from tests.support.models import converted, recorded_groups
from tests.support.rank_programs import train_steps
from tests.support.ranks import on_ranks

_OBJECTIVE = {
    "loss": {"importance_cap": 2.0},
    "optimizer": {"lr": 1e-4, "eps": 1e-6},
    "emulate_precision": True,
}


class _Lossless(Arithmetic):
    def multiply(self, left, right, dtype=None):
        return super().multiply(left, right, torch.float32)

    def _quantise(self, x, sizes, role, over_tokens):
        return Quantised(pad(x, (0, sizes[1] - x.shape[-1], 0, sizes[0] - x.shape[-2])).clone())


def without_rounding(*arguments, **keys):
    with (
        patch("omnigrpo.core.precision.choice.Arithmetic", _Lossless),
        patch("omnigrpo.core.model.policy.resolve_dtype", lambda _: torch.float32),
    ):
        return train_steps(*arguments, **keys)


def two_steps(model, ranks, program=train_steps, **keys):
    groups = pickle.dumps(recorded_groups(model))
    return on_ranks(ranks, program, converted(model).folder, groups, (1, 2), **_OBJECTIVE | keys)[0]


@functools.cache
def in_fp32(model):
    return two_steps(model, 1)


def assert_exact_but_for_rounding(model, ranks, **keys):
    found, expected = two_steps(model, ranks, without_rounding, **keys), in_fp32(model)
    for ours, theirs in zip(found["metrics"], expected["metrics"], strict=True):
        for name in ("loss", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4), name
    for name, weight in expected["weights"].items():
        np.testing.assert_allclose(found["weights"][name], weight, atol=2e-5, err_msg=name)
