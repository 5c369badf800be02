"""Each fast kernel against its plain twin: in bf16 on a GPU, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from omnigrpo.core.kernels import liger, logprobs, norms
from omnigrpo.core.kernels.activations import plain_activate
from omnigrpo.core.kernels.adam_state import AdamStep
from omnigrpo.core.kernels.adamw import plain_adamw_step
from omnigrpo.core.kernels.dispatch import HOPPER
from omnigrpo.core.kernels.gradients import AccumulatingLinear
from omnigrpo.core.kernels.rope import plain_rotated
from omnigrpo.core.kernels.segments import ROOT, Segments
from omnigrpo.core.layers.adapter import Factors
from omnigrpo.core.layers.attention import kernels as attention
from omnigrpo.core.layers.delta_net.kernels import plain_delta_scan
from omnigrpo.core.layers.delta_net.spec import DeltaNetSpec
from omnigrpo.core.layers.mamba import kernels as mamba
from omnigrpo.core.layers.moe import kernels as experts
from omnigrpo.core.layers.state import Softmax
from tests.support.kernels import (
    ACTIVATIONS,
    adam_slice,
    adapter_factors,
    assert_same_function,
    mamba_inputs,
    moe_spec,
    randn,
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, DTYPE, TOLERANCE = ("cpu", torch.float32, 1e-4) if INTERPRETED else ("cuda", torch.bfloat16, 1.2e-2)
on_gpu = pytest.mark.gpu
in_triton = (lambda test: test) if INTERPRETED else on_gpu

SHORT_ROW = Segments((65, 1, 2, 70, 5, 2, 3, 1), (ROOT, 0, 0, 0, ROOT, ROOT, 5, 5))
LONG_ROW = Segments((359, 1024, 1, 2, 64, 333, 700, 1, 130, 3), (ROOT, 0, 0, 0, 0, 0, ROOT, ROOT, 7, 7))
ROW = SHORT_ROW if INTERPRETED else LONG_ROW


def assert_twins(fast, plain, inputs, tolerance=TOLERANCE):
    assert_same_function(fast, plain, [tensor.to(DEVICE, DTYPE) for tensor in inputs], tolerance)


@pytest.mark.skipif(INTERPRETED, reason="this is the interpreter's run")
def test_the_triton_kernels_pass_in_the_interpreter():
    # Triton reads the switch when it is imported, so it takes a process of its own.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-m", "not gpu", __file__]
    command.append(__file__.replace("test_fast", "test_decoding"))
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@in_triton
@pytest.mark.parametrize(
    "sizes",
    [(4, 2, 6, 16)]
    if INTERPRETED
    else [(64, 8, 64, 128), (8, 1, 64, 128), (8, 2, 16, 16), (8, 8, 32, 16), (4, 2, 80, 128)],
)
def test_mamba_scan(sizes):
    from omnigrpo.core.layers.mamba.cuda.mamba import fast_mamba_scan

    named = dict(zip(("groups", "head_dim", "state_dim"), sizes[1:], strict=True))
    ends = []

    def output(scan, *inputs):
        out, end = scan(*inputs, segments=ROW, **named)
        ends.append(end)
        return out

    assert_twins(
        partial(output, fast_mamba_scan),
        partial(output, mamba.plain_mamba_scan),
        mamba_inputs(ROW.total, *sizes),
        2 * TOLERANCE,  # the gradient of `a` is a few sums of thousands of terms that nearly cancel
    )
    assert (ends[0] - ends[1]).norm() < TOLERANCE * ends[1].norm()


@in_triton
@pytest.mark.parametrize("sizes", [(2, 4, 24, 72)] if INTERPRETED else [(16, 32, 128, 128), (2, 6, 32, 16)])
@pytest.mark.parametrize("likeness", [0, 3], ids=["unlike-keys", "like-keys"])
def test_delta_scan(sizes, likeness):
    from omnigrpo.core.layers.delta_net.cuda.scan import fast_delta_scan

    key_heads, heads, key_dim, value_dim = sizes
    spec = DeltaNetSpec(
        hidden=8, key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=value_dim
    )
    qkv = randn(ROW.total, spec.channels) + likeness * randn(spec.channels)
    # Slow decay, so that a state lost between chunks shows.
    log_decay = -randn(ROW.total, heads).abs() * torch.logspace(-2.5, 0, heads)
    inputs = [
        qkv,
        (randn(ROW.total, heads) + likeness).sigmoid(),
        log_decay,
        randn(spec.channels, 4, scale=0.5),
    ]
    ends = []

    def output(scan, qkv, beta, log_decay, weight):
        out, end = scan(qkv, beta.float(), log_decay.float(), weight, spec, ROW)
        ends.append(end)
        return out

    assert_twins(partial(output, fast_delta_scan), partial(output, plain_delta_scan), inputs, 2 * TOLERANCE)
    assert (ends[0] - ends[1]).norm() < TOLERANCE * ends[1].norm()


@in_triton
@pytest.mark.parametrize(("width", "group_size"), [(2688, 2688), (4096, 512), (24, 12)])
def test_rms_norm(width, group_size):
    from omnigrpo.core.kernels.cuda.norms import fast_rms_norm

    assert_twins(
        lambda x, weight: fast_rms_norm(x, weight, group_size, 0.1),
        lambda x, weight: norms.plain_rms_norm(x, weight, group_size, 0.1),
        [randn(19 if INTERPRETED else 777, 1, width), randn(width)],
    )


@in_triton
def test_a_gated_rms_norm():
    from omnigrpo.core.kernels.cuda.norms import fast_rms_norm

    assert_twins(
        lambda x, gate, weight: fast_rms_norm(x, weight, 128, 0.1, gate),
        lambda *inputs: norms.gated_rms_norm(*inputs, 0.1),
        [randn(19, 3, 128), randn(19, 3, 128), randn(128)],
    )


@in_triton
@pytest.mark.parametrize("activation", ["squared_relu", "swiglu"])
def test_an_mlps_activation(activation):
    from omnigrpo.core.kernels.cuda.activations import fast_activation

    assert_twins(
        lambda x: fast_activation(x, activation),
        lambda x: plain_activate(x, 1, activation),
        [randn(9, 1, 3712)],
    )


@in_triton
@pytest.mark.parametrize(("heads", "width", "half"), [(20, 80, 40), (3, 256, 32), (1, 128, 64)])
def test_rope_on_a_part_of_a_fused_projection(heads, width, half):
    from omnigrpo.core.kernels.cuda.rope import fast_rotated

    angles = randn(7, 1, half, scale=3).to(DEVICE)
    assert_twins(
        lambda fused: fast_rotated(fused[:, :, 1], angles.cos(), angles.sin()),
        lambda fused: plain_rotated(fused[:, :, 1], angles.cos(), angles.sin()),
        [randn(7, heads, 3, width)],
    )


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def either_up_projection(request, monkeypatch):
    if request.param and not INTERPRETED and torch.cuda.get_device_capability()[0] != HOPPER:
        pytest.skip("needs Hopper")
    monkeypatch.setattr("omnigrpo.core.layers.moe.cuda.experts.is_hopper", lambda _: request.param)


@in_triton
@pytest.mark.parametrize(
    "sizes", [(50, 3, 16, 264)] if INTERPRETED else [(1500, 3, 2688, 1856), (3, 3, 64, 32), (700, 1, 128, 64)]
)
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
def test_experts(sizes, activation, parts, either_up_projection):
    from omnigrpo.core.layers.moe.cuda.experts import fast_experts

    tokens, top_k, hidden, width = sizes
    # The first, the last and a middle expert get no token.
    chosen = torch.tensor([1, 2, 4, 5])[randn(tokens, 4).argsort()[:, :top_k]].to(DEVICE)
    assert_twins(
        lambda x, *rest: fast_experts(x, chosen, *rest, activation),
        lambda x, *rest: experts.plain_experts(x, chosen, *rest, activation),
        [
            randn(tokens, hidden),
            randn(tokens, top_k),
            randn(7, parts * width, hidden),
            randn(7, hidden, width),
        ],
    )


@in_triton
@pytest.mark.parametrize("sizes", [(50, 16, 24)] if INTERPRETED else [(1500, 2880, 2880)])
def test_clamped_experts_with_biases(sizes, either_up_projection):
    from omnigrpo.core.layers.moe.cuda.experts import fast_experts

    tokens, hidden, width = sizes
    chosen = torch.tensor([1, 2, 4, 5])[randn(tokens, 4).argsort()[:, :3]].to(DEVICE)
    up = randn(7, 2 * width, hidden, scale=4 * hidden**-0.5)  # one product in ten is beyond the clamp
    assert_twins(
        lambda x, *rest: fast_experts(x, chosen, *rest[:3], "clamped_swiglu", None, rest[3]),
        lambda x, *rest: experts.plain_experts(x, chosen, *rest[:3], "clamped_swiglu", None, rest[3]),
        [randn(tokens, hidden), randn(tokens, 3), up, randn(7, hidden, width), randn(7, 2 * width)],
        TOLERANCE if INTERPRETED else 0.1,  # rounding moves a few products across the clamp, and its step
    )


@in_triton
@pytest.mark.parametrize(
    "sizes",
    [(90, 16, 24, 5)] if INTERPRETED else [(1500, 2688, 1856, 16), (700, 128, 64, 6), (300, 256, 64, 256)],
)
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
def test_experts_with_adapters(sizes, activation, parts):
    from omnigrpo.core.layers.moe.cuda.experts import fast_experts

    tokens, hidden, width, rank = sizes
    chosen = torch.tensor([1, 2, 4, 5])[randn(tokens, 4).argsort()[:, :3]].to(DEVICE)
    shapes = (parts * width, hidden), (hidden, width)
    weights = [randn(7, *shape, scale=shape[1] ** -0.5).to(DEVICE, DTYPE) for shape in shapes]

    def through(function):
        def call(x, probs, *factors):
            adapters = Factors(*factors[:2], 1.5), Factors(*factors[2:], 1.5)
            return function(x, chosen, probs, *(weight.to(x) for weight in weights), activation, adapters)

        return call

    factors = [factor for shape in shapes for factor in adapter_factors(7, *shape, rank)]
    assert_twins(
        through(fast_experts),
        through(experts.plain_experts),
        [randn(tokens, hidden), randn(tokens, 3), *factors],
    )


@in_triton
def test_adapters_beside_a_quantised_product_leave_its_padding_alone():
    from omnigrpo.core.layers.moe.cuda.adapters import fast_adapters

    ends = torch.tensor([0, 80, 96], dtype=torch.int32, device=DEVICE)

    def plain(product, rows, *factors):
        added = [
            Factors(*factors, 1.5).of_expert(n, rows[own]) for n, own in ((1, slice(80)), (2, slice(80, 96)))
        ]
        return product + torch.cat([*added, torch.zeros_like(product[96:])])

    assert_twins(
        lambda product, rows, *factors: fast_adapters(product, rows, Factors(*factors, 1.5), ends),
        plain,
        [randn(128, 40), randn(128, 72), *adapter_factors(3, 40, 72, 6)],
    )


@in_triton
def test_logprobs(monkeypatch):
    tokens, vocabulary = (7, 5000) if INTERPRETED else (1001, 49280)
    labels = torch.linspace(3, vocabulary - 2, tokens).long().to(DEVICE)

    def through(softmax):
        def function(hidden, weight):
            for twin in ("plain_softmax", "fast_softmax"):
                monkeypatch.setattr(logprobs, twin, lambda: softmax)
            return logprobs.token_logprobs(
                hidden, weight, labels, temperature=0.7, banned=(2, vocabulary - 1)
            )

        return function

    fast = replace(logprobs.fast_softmax(), chunk_logits=tokens // 2 * vocabulary)
    assert_twins(
        through(fast),
        through(logprobs.plain_softmax()),
        [randn(tokens, 64), randn(vocabulary, 64, scale=0.1)],
    )


@on_gpu
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(32, 2, 128), (9, 3, 64), (4, 2, 16)])
@pytest.mark.parametrize(
    "row", [LONG_ROW, Segments((300, 1, 77), (ROOT,) * 3), Segments((9, 1, 1), (ROOT, 0, 0))]
)
def test_shared_prompt_attention(row, heads, kv_heads, width):
    assert_twins(
        lambda *qkv: attention.shared_prompt_attention(*qkv, row),
        lambda *qkv: attention.plain_attention(*qkv, row),
        [randn(row.total, count, width) for count in (heads, kv_heads, kv_heads)],
    )


@in_triton
@pytest.mark.parametrize("sizes", [(4, 2, 16)] if INTERPRETED else [(32, 2, 128), (9, 3, 64), (4, 4, 64)])
def test_hoppers_attention_where_runs_end_inside_tiles_and_at_their_edges(sizes):
    from omnigrpo.core.layers.attention.cuda.hopper import hopper_attention

    if not INTERPRETED and torch.cuda.get_device_capability()[0] != HOPPER:
        pytest.skip("needs Hopper")
    row = Segments((150, 170, 1, 64, 64, 3, 2), (ROOT, 0, 0, 0, ROOT, 4, ROOT))
    heads, kv_heads, width = sizes
    assert_twins(
        lambda *qkv: hopper_attention(*qkv, row),
        lambda *qkv: attention.plain_attention(*qkv, row),
        [randn(row.total, count, width) for count in (heads, kv_heads, kv_heads)],
    )


@on_gpu
@pytest.mark.parametrize("window", [0, 7, 128])
def test_attention_with_sinks_and_a_window(window):
    def through(function):
        return lambda q, k, v, sinks: function(q, k, v, LONG_ROW, Softmax(0.2, window, sinks))

    inputs = [*(randn(LONG_ROW.total, count, 64) for count in (16, 2, 2)), randn(16) + 3]
    assert_twins(through(attention.shared_prompt_attention), through(attention.plain_attention), inputs, 0.03)


@on_gpu
def test_image_attention():
    images = Segments((1130, 26, 300), (ROOT,) * 3)
    assert_twins(
        lambda *qkv: attention.image_attention(*qkv, images),
        lambda *qkv: attention.plain_image_attention(*qkv, images),
        [randn(images.total, 16, 80) for _ in range(3)],
    )


@on_gpu
def test_the_router_chooses_as_it_does_in_fp32():
    bias = randn(32, scale=0.1).cuda()

    def dense_probs(x, weight):
        chosen, probs = experts.route(x, weight, bias, moe_spec(32, 6, "sigmoid"))
        return probs.new_zeros(len(x), 32).scatter(1, chosen, probs)

    assert_twins(dense_probs, dense_probs, [randn(200, 256), randn(32, 256, scale=0.05)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
def test_the_output_layers_gradient_is_whole_when_the_backward_pass_ends(device):
    hidden, weight = (randn(*shape).to(device, torch.bfloat16) for shape in ((40, 64), (512, 64)))
    labels, slopes = torch.arange(40, device=device), randn(40).to(device)

    def backward(predict_grad):
        logprobs.token_logprobs(hidden, weight, labels, predict_grad=predict_grad).backward(slopes)

    weight.requires_grad_()
    backward(None)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    backward(lambda tokens, _: slopes[tokens] * (labels[tokens] % 2))  # wrong for every other token
    assert (weight.main_grad - weight.grad).norm() < 1e-2 * weight.grad.float().norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
def test_a_linear_layer_adds_to_the_gradient_sum(device):
    layer = AccumulatingLinear(64, 32, device=device, dtype=torch.bfloat16)
    layer.weight.main_grad = torch.full((32, 64), 1000.0, device=device)
    x = randn(5, 3, 64).to(device, torch.bfloat16).requires_grad_()
    layer(x).sum().backward()
    assert layer.weight.grad is None
    added = x.float().sum(dim=(0, 1)).expand(32, -1)
    torch.testing.assert_close(layer.weight.main_grad - 1000, added, rtol=1e-2, atol=1e-3)
    torch.testing.assert_close(x.grad[0, 0], layer.weight.sum(dim=0))
    assert (layer.bias.grad == 15).all()


@in_triton
@pytest.mark.parametrize(
    ("weight", "moments", "extension"),
    [
        (torch.float32, torch.float32, None),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.int16),
    ],
)
def test_adamw(weight, moments, extension):
    from omnigrpo.core.kernels.cuda.adamw import fast_adamw_step

    start, grads = randn(5001).to(DEVICE), randn(3, 5001).to(DEVICE)
    parts = [adam_slice(start, weight, moments, extension) for _ in range(2)]
    for part, twin in zip(parts, (fast_adamw_step, plain_adamw_step), strict=True):
        for number, grad in enumerate(grads, start=1):
            part.grad.copy_(grad)
            twin(part, AdamStep(number, lr=0.01, beta1=0.9, beta2=0.99, eps=1e-3, clip=1 / number))
    fast, plain = parts
    assert (fast.master() - plain.master()).norm() < 1e-4 * (plain.master() - start).norm()
    # With the same noise, only a value at the very edge can round the other way.
    assert torch.isclose(fast.exp_avg_sq, plain.exp_avg_sq, rtol=1e-4).float().mean() > 0.995
    assert ((fast.weight - fast.master()).abs() <= fast.master().abs() / 128).all()


@on_gpu
def test_ligers_kernels_compute_what_ours_do():
    pytest.importorskip("liger_kernel")
    assert_twins(
        lambda x, weight: liger.liger_rms_norm(x, weight, 0.1),
        lambda x, weight: norms.rms_norm(x, weight, 0.1),
        [randn(33, 1, 2688), randn(2688)],
    )
    options = {"labels": torch.arange(3, 303, device=DEVICE), "temperature": 0.7, "banned": (2, 499)}
    assert_twins(
        lambda hidden, weight: liger.liger_token_logprobs(hidden, weight, **options),
        lambda hidden, weight: logprobs.token_logprobs(hidden, weight, **options),
        [randn(300, 64), randn(500, 64, scale=0.1)],
    )
