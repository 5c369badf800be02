"""The native kernels against the emulation: on a GPU, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from omnigrpo.core.layers.moe.quantised import quantised_experts
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.precision.linear import quantised_linear
from tests.support.kernels import ACTIVATIONS, output_and_gradients, randn, round_as_hardware

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
in_triton = (lambda test: test) if INTERPRETED else pytest.mark.gpu
FP8 = FORMATS["fp8"]


@pytest.fixture(autouse=True)
def hardware_rounding(monkeypatch):
    if INTERPRETED:
        round_as_hardware(monkeypatch)


def native(name, multiplies=True):
    """Hopper can run the casts of every format."""
    needed = FORMATS[name] if multiplies else FP8
    if not INTERPRETED and torch.cuda.get_device_capability()[0] < needed.first_capability:
        pytest.skip(f"needs {needed.first_generation}")
    from omnigrpo.core.layers.moe.cuda.fp8 import fp8_experts
    from omnigrpo.core.precision.cuda.blackwell import BlockScaled
    from omnigrpo.core.precision.cuda.fp8 import Fp8

    return (Fp8(FP8), fp8_experts) if name == "fp8" else (BlockScaled(FORMATS[name]), quantised_experts)


def wide_ranging(*shape):
    return (randn(*shape) * randn(*shape, scale=3).exp()).to(DEVICE, torch.bfloat16)


def assert_close(function, reference, inputs, tolerance):
    inputs = [tensor.to(DEVICE, torch.bfloat16) for tensor in inputs]
    pairs = zip(output_and_gradients(function, inputs), output_and_gradients(reference, inputs), strict=True)
    errors = [((ours - theirs).float().norm() / theirs.float().norm()).item() for ours, theirs in pairs]
    assert all(error <= tolerance for error in errors), errors


@pytest.mark.skipif(INTERPRETED, reason="this is the interpreter's run")
def test_the_triton_kernels_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-m", "not gpu", __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@in_triton
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("role", "shape"), [("input", (70, 72)), ("gradient", (70, 72)), ("weight", (2, 40, 72))]
)
def test_casts_give_the_emulations_numbers(name, role, shape):
    x, (arithmetic, _) = wide_ranging(*shape), native(name, multiplies=False)
    for ours, theirs in zip(
        arithmetic.cast_both(x, role), Arithmetic(FORMATS[name]).cast_both(x, role), strict=True
    ):
        assert ours.scale == theirs.scale
        assert torch.equal(ours.dequantised(), theirs.dequantised())


@in_triton
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_cast_hides_no_overflow(name, bad):
    x = wide_ranging(70, 72)
    x[50, 5] = bad
    assert native(name, multiplies=False)[0].cast(x, "input").dequantised()[50, :16].isnan().all()


@in_triton
@pytest.mark.parametrize("name", ["fp8"] if INTERPRETED else FORMATS)
@pytest.mark.parametrize("sizes", [(50, 48, 24)] if INTERPRETED else [(4001, 2688, 1288)])
def test_linear(name, sizes):
    tokens, inputs, outputs = sizes
    arithmetic, _ = native(name)
    assert_close(
        lambda x, weight: quantised_linear(x, weight, arithmetic),
        lambda x, weight: quantised_linear(x, weight, Arithmetic(FORMATS[name])),
        [randn(tokens, 1, inputs), randn(outputs, inputs)],
        tolerance=5e-3,
    )


@in_triton
@pytest.mark.parametrize("name", ["fp8"] if INTERPRETED else FORMATS)
@pytest.mark.parametrize(
    "sizes", [(180, 3, 40, 24)] if INTERPRETED else [(1500, 3, 2688, 1856), (3, 1, 128, 72)]
)
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
def test_experts(name, sizes, activation, parts):
    tokens, top_k, hidden, width = sizes
    width += -width % 16 * (parts - 1)  # a gated width is never padded
    arithmetic, experts = native(name)
    # The first, the last and a middle expert get no token.
    chosen = torch.tensor([1, 2, 4, 5])[randn(tokens, 4).argsort()[:, :top_k]].to(DEVICE)
    assert_close(
        lambda x, *rest: experts(x, chosen, *rest, activation, arithmetic),
        lambda x, *rest: quantised_experts(x, chosen, *rest, activation, Arithmetic(FORMATS[name])),
        [
            randn(tokens, hidden),
            randn(tokens, top_k),
            randn(7, parts * width, hidden),
            randn(7, hidden, width),
        ],
        # Hopper sums FP8 products in fewer bits than fp32, which tips some roundings of the next cast.
        tolerance=5e-3 if INTERPRETED else 2.5e-2,
    )


@in_triton
def test_a_rank_whose_experts_get_no_token_has_zero_gradients():
    arithmetic, experts = native("fp8")
    chosen = torch.zeros((0, 1), dtype=torch.long, device=DEVICE)
    inputs = [randn(0, 128), randn(0, 1), randn(7, 72, 128), randn(7, 128, 72)]
    out, _, _, up, down = output_and_gradients(
        lambda x, *rest: experts(x, chosen, *rest, "squared_relu", arithmetic),
        [x.to(DEVICE, torch.bfloat16) for x in inputs],
    )
    assert out.shape == (0, 128)
    assert not up.any() and not down.any()
