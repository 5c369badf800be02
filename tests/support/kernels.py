"""Comparing two implementations of one differentiable function."""

import os
from functools import cache

import torch

from omnigrpo.core.kernels.adam_state import AdamSlice
from omnigrpo.core.layers.moe.spec import MoeSpec

ACTIVATIONS = [("squared_relu", 1), ("swiglu", 2)]  # with how many products the first weight fuses


def moe_spec(experts, top_k, scores, normalise=True, **more):
    sizes = {"hidden": 1, "width": 1, "experts": experts, "top_k": top_k}
    return MoeSpec(**sizes, activation="swiglu", scores=scores, normalise=normalise, scale=2.5, **more)


def randn(*shape, scale=1.0):
    """Each test has its own stream, so that it fails alone as it did among the others."""
    return torch.randn(shape, generator=_generator_of(os.environ.get("PYTEST_CURRENT_TEST"))) * scale


@cache
def _generator_of(_test):
    return torch.Generator().manual_seed(0)


def adapter_factors(experts, outputs, inputs, rank):
    """An A and a B that change a product by about half."""
    return randn(experts, rank, inputs, scale=inputs**-0.5), randn(
        experts, outputs, rank, scale=0.3 * rank**-0.5
    )


def mamba_inputs(tokens, heads, groups, head_dim, state_dim):
    channels = heads * head_dim + 2 * groups * state_dim
    zxbcdt = randn(tokens, heads * head_dim + channels + heads)
    # Slow decay, so that a state lost between chunks shows.
    a = -torch.logspace(-1.5, 0.5, heads)
    return [zxbcdt, randn(channels, 4, scale=0.5), randn(channels), randn(heads) - 2, a, randn(heads)]


def output_and_gradients(function, inputs):
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, leaves, upstream.to(output))]


def assert_same_function(function, reference, inputs, tolerance=2e-5):
    """Output and gradients agree, by relative norm, with the reference's on fp32 copies of the inputs."""
    found = output_and_gradients(function, inputs)
    expected = output_and_gradients(reference, [tensor.float() for tensor in inputs])
    errors = [
        ((ours.float() - theirs).norm() / theirs.norm().clamp(min=1e-20)).item()
        for ours, theirs in zip(found, expected, strict=True)
    ]
    assert all(error <= tolerance for error in errors), errors


def adam_slice(master, weight_dtype, moment_dtype, extension_dtype):
    dtypes = (weight_dtype, torch.float32, moment_dtype, moment_dtype, extension_dtype)
    part = AdamSlice(*(dtype and torch.zeros_like(master, dtype=dtype) for dtype in dtypes), 0.1, start=7)
    part.set_master(master)
    return part


def round_as_hardware(monkeypatch):
    """Triton's interpreter truncates to bf16, and loses the carry when it rounds to FP8."""
    from triton.runtime import interpreter

    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    dtypes |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def convert(array, source, target, _):
        values = torch.frombuffer(bytearray(array.tobytes()), dtype=dtypes[source.name])
        bits = getattr(torch, f"uint{target.primitive_bitwidth}")
        return values.to(dtypes[target.name]).view(bits).numpy().reshape(array.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
