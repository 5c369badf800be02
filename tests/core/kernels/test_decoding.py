"""The decoding kernels against their plain twins: in bf16 on a GPU, and otherwise in Triton's interpreter."""

import math

import pytest
import torch

from omnigrpo.core.kernels.block_logsumexp import block_width, plain_block_logsumexp
from omnigrpo.core.kernels.norms import NormWeights, plain_rms_norm
from omnigrpo.core.kernels.segments import IDLE, Cursors
from omnigrpo.core.layers.adapter import Factors
from omnigrpo.core.layers.attention.kernels import plain_attend_to_cache, plain_prepare_heads
from omnigrpo.core.layers.delta_net.kernels import plain_delta_step
from omnigrpo.core.layers.delta_net.spec import DeltaNetSpec
from omnigrpo.core.layers.mamba.decode_kernels import mamba_step, plain_mamba_step
from omnigrpo.core.layers.moe.kernels import plain_decode_experts, route
from omnigrpo.core.layers.state import (
    DeltaState,
    DeltaWeights,
    Fp8Experts,
    KeyValues,
    MambaState,
    ScanWeights,
    Softmax,
    read_states,
    write_states,
)
from omnigrpo.core.precision.quantisers import to_fp8_rows
from tests.core.kernels.test_fast import DEVICE, DTYPE, INTERPRETED, TOLERANCE, in_triton
from tests.support.kernels import ACTIVATIONS, adapter_factors, moe_spec, randn, round_as_hardware


def values(*shape, scale=1.0):
    return randn(*shape, scale=scale).to(DEVICE, DTYPE)


def integers(*numbers):
    return torch.tensor(numbers, device=DEVICE)


def cache_of(kind, *tensors):
    return kind(*tensors, integers(*(tensor.data_ptr() for tensor in tensors)))


def copied(cache):
    return cache_of(type(cache), *(tensor.clone() for tensor in cache[:-1]))


def as_a_graph_remembers(cache):
    """The tensors that a graph captured are gone, and only the table of addresses says where the new are."""
    return type(cache)(*(torch.zeros_like(tensor) for tensor in cache[:-1]), cache.addresses)


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= TOLERANCE * theirs.float().norm()


@pytest.fixture(params=[4] if INTERPRETED else [4, 12, 48], ids="load{}".format)
def each_tile(request, monkeypatch):
    """Each load takes a tile of its own, which a GPU compiles to other instructions."""
    from omnigrpo.core.layers.moe.cuda import decode

    tile_for = decode.product_tile
    monkeypatch.setattr(decode, "product_tile", lambda _, *rest: tile_for(request.param, *rest))


def five_slots(kind, channels, *shape):
    leftovers, states = values(5, 16, channels + shape[0]).fill_(torch.nan), values(5, 2, *shape)
    write_states(states, integers(*range(5)), randn(5, *shape).to(DEVICE))
    return cache_of(kind, values(5, 3, channels), states, leftovers)


def assert_same_slots(*twins):
    assert_close(*([it.windows, *read_states(it.states, integers(*range(5)))] for it in twins))


def ten_rows():
    """A group of six whose first has just ended, a group of two, a group of one, and a row that only pads."""
    prompts = [(130, [7, 2, 9])] * 6 + [(1, [4])] * 2 + [(64, [0]), (0, [])]
    own_lengths, free = [5, 69, 0, 64, 63, 1, 128, 3, 9, 0], iter(range(40, 9, -1))
    tables = [
        [*shared, *(next(free) for _ in range(own // 64 + 1)), *[0] * 6][:6]
        for (_, shared), own in zip(prompts, own_lengths, strict=True)
    ]
    rows = [IDLE, *range(8), IDLE], [length for length, _ in prompts], own_lengths, [*range(6), 0, 1, 0, 0]
    return Cursors(*(integers(*column) for column in (*rows, tables)))


@in_triton
@pytest.mark.parametrize(("width", "is_zero_centred"), [(2688, False), (72, True)])
def test_the_residual_is_added_to_and_normed(width, is_zero_centred):
    from omnigrpo.core.kernels.cuda.norms import fast_add_and_norm

    residual, added = values(5, width), values(5, width + 8)[:, :width]
    total, norm = residual + added, NormWeights(values(width), 0.1, is_zero_centred)
    assert_close(fast_add_and_norm(residual, added, *norm), plain_rms_norm(total, norm.gain, width, 0.1))
    assert torch.equal(residual, total)


@in_triton
@pytest.mark.parametrize(
    ("queries", "width", "half", "is_zero_centred"),
    [(2, 128, 64, False), (3, 256, 32, True), (8, 64, 32, None), (16, 128, 0, None), (1, 80, 20, False)],
    ids=["qwen3", "qwen3.5", "gpt-oss", "omni", "odd sizes"],
)
def test_heads_are_taken_from_their_projection(queries, width, half, is_zero_centred):
    from omnigrpo.core.layers.attention.cuda.heads import fast_prepare_heads

    fused, angles = values(7, 5, 2 * queries + 2, width)[:, 1:4], randn(7, 1, half, scale=3).to(DEVICE)
    norms = [NormWeights(values(width), 0.1, is_zero_centred) for _ in "qk"]
    inputs = fused[:, :, queries:-2], fused[:, :, -2], fused[:, :, -1]
    inputs += None if is_zero_centred is None else norms, (angles.cos(), angles.sin()) if half else None
    assert_close(fast_prepare_heads(*inputs), plain_prepare_heads(*inputs))


@in_triton
@pytest.mark.parametrize(("heads", "latent", "rotary"), [(20, 72, 8)] if INTERPRETED else [(20, 512, 64)])
def test_attention_to_the_latent_cache(heads, latent, rotary):
    from omnigrpo.core.layers.latent_attention.cuda.decode import fast_attend_to_latents

    twin = copied(cache := cache_of(KeyValues, values(41, 64, 1, 1, width := latent + rotary)))
    q, entry = values(10, heads, width), values(10, 1, width)
    found = fast_attend_to_latents(q, entry, as_a_graph_remembers(cache), ten_rows(), latent, 0.1)
    assert_close(found, plain_attend_to_cache(q, entry, entry, twin, ten_rows(), Softmax(0.1))[..., :latent])
    assert torch.equal(cache.pages, twin.pages)


@in_triton
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window"),
    [(9, 3, 32, None), (32, 2, 128, None), (2, 2, 256, None), (6, 2, 64, 0), (6, 2, 64, 7), (6, 2, 64, 128)],
)
def test_attention_to_the_cache(heads, kv_heads, width, window):
    from omnigrpo.core.layers.attention.cuda.decode import fast_attend_to_cache

    cursors, softmax = ten_rows(), Softmax() if window is None else Softmax(0.2, window, values(heads) + 3)
    twin = copied(cache := cache_of(KeyValues, values(41, 64, 2, kv_heads, width)))
    qkv = [values(10, count, width) for count in (heads, kv_heads, kv_heads)]
    found = fast_attend_to_cache(*qkv, as_a_graph_remembers(cache), cursors, softmax)
    assert_close(found, plain_attend_to_cache(*qkv, twin, cursors, softmax))
    assert torch.equal(cache.pages, twin.pages)


@in_triton
@pytest.mark.parametrize("sizes", [(4, 2, 40, 12)] if INTERPRETED else [(64, 8, 64, 128), (4, 2, 40, 12)])
def test_mamba_steps_of_slots_that_write_their_states_at_different_times(sizes):
    from omnigrpo.core.layers.mamba.cuda.decode import fast_mamba_step

    heads, groups, width, state_width = sizes
    channels = heads * width + 2 * groups * state_width
    weights = ScanWeights(values(channels, 4, scale=0.5), values(channels), *values(3, heads))
    weights.a_log.sub_(3)  # so that a state remembers all of these tokens
    twin = copied(state := five_slots(MambaState, channels, heads, width, state_width))
    for step, zxbcdt in enumerate(values(33, 3, heads * width + channels + heads)):
        slots = integers(3 if step < 32 else IDLE, IDLE, 0 if step else IDLE)
        cursors = Cursors(slots, slots, integers(step, -1, step - 1), slots, slots)
        found = fast_mamba_step(zxbcdt, weights, as_a_graph_remembers(state), cursors)
        assert_close([found], [plain_mamba_step(zxbcdt, weights, twin, slots)])
    assert_same_slots(state, twin)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bf16_mamba_state_follows_a_decay_that_rounding_would_stop(device):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    weights = ScanWeights(zeros(192, 4), zeros(192), zeros(1), zeros(1) - 9, zeros(1))
    tensors = zeros(1, 3, 192), zeros(1, 2, 1, 64, 64), zeros(1, 16, 193)
    state = MambaState(*tensors, torch.tensor([it.data_ptr() for it in tensors], device=device))
    write_states(state.states, slots := zeros(1).long(), zeros(1, 1, 64, 64).float() + 1)
    for step in range(320):
        mamba_step(zeros(1, 257), weights, state, Cursors(slots, slots, slots + step, slots, slots))
    assert 1 - read_states(state.states, slots).mean().item() == pytest.approx(
        -math.expm1(-320 * math.log(2) / math.e**9), rel=0.02
    )


@in_triton
@pytest.mark.parametrize("sizes", [(2, 4, 24, 40)] if INTERPRETED else [(16, 32, 128, 128), (2, 4, 24, 40)])
def test_steps_of_the_delta_rule(sizes):
    from omnigrpo.core.layers.delta_net.cuda.decode import fast_delta_step

    key_heads, heads, key_dim, value_dim = sizes
    spec = DeltaNetSpec(
        hidden=8, key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=value_dim
    )
    weights = DeltaWeights(values(spec.channels, 4, scale=0.5), values(heads) - 3, values(heads))
    twin = copied(state := five_slots(DeltaState, spec.channels, heads, key_dim, value_dim))
    for step, fused in enumerate(values(33, 3, spec.channels + 2 * heads)):
        slots = integers(3 if step < 32 else IDLE, IDLE, 0 if step else IDLE)
        cursors = Cursors(slots, slots, integers(step, -1, step - 1), slots, slots)
        inputs = (*fused.split([spec.channels, heads, heads], dim=1), weights, spec)
        found = fast_delta_step(*inputs, as_a_graph_remembers(state), cursors)
        assert_close([found], [plain_delta_step(*inputs, twin, cursors)])
    assert_same_slots(state, twin)


@in_triton
@pytest.mark.parametrize("sizes", [(150, 72, 136)] if INTERPRETED else [(150, 72, 136), (700, 2688, 1856)])
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
@pytest.mark.parametrize("rank", [0, 6] if INTERPRETED else [0, 6, 16, 256])
def test_a_ranks_experts_leave_out_the_choices_of_other_ranks(sizes, activation, parts, rank, each_tile):
    from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts

    tokens, hidden, width = sizes
    probs, chosen = randn(tokens, 6).to(DEVICE).sigmoid().topk(3)
    up = values(3, parts * width, hidden, scale=hidden**-0.5)
    down = values(3, hidden, width, scale=width**-0.5)
    inputs = (values(tokens, hidden), chosen - 2, probs, up, down, activation)
    if rank:
        factors = ([it.to(up) for it in adapter_factors(*weight.shape, rank)] for weight in (up, down))
        inputs += ([Factors(*own, 1.5) for own in factors],)
    assert_close([fast_decode_experts(*inputs)], [plain_decode_experts(*inputs)])


@in_triton
@pytest.mark.parametrize(("tokens", "tile"), [(60, 16), (150, 32), (400, 64)])
def test_an_expert_that_every_token_chooses(tokens, tile):
    from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts, product_tile

    assert product_tile(tokens / 16)["BM"] == tile
    weights = values(16, 24, 16, scale=0.3), values(16, 16, 24, scale=0.3), "squared_relu"
    inputs = values(tokens, 16), integers(*[[5]] * tokens), values(tokens, 1).float(), *weights
    assert_close([fast_decode_experts(*inputs)], [plain_decode_experts(*inputs)])


@in_triton
def test_clamped_experts_with_biases(each_tile):
    from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts

    probs, chosen = randn(70, 6).to(DEVICE).sigmoid().topk(3)
    weights = values(3, 272, 72, scale=0.5), values(3, 72, 136, scale=0.1), "clamped_swiglu"
    inputs = values(70, 72), chosen - 2, probs, *weights, None, None, values(3, 272)
    assert_close([fast_decode_experts(*inputs)], [plain_decode_experts(*inputs)])


@in_triton
@pytest.mark.parametrize("sizes", [(70, 144, 80)] if INTERPRETED else [(70, 144, 80), (700, 2688, 1856)])
@pytest.mark.parametrize(("activation", "parts"), ACTIVATIONS)
@pytest.mark.parametrize("rank", [0, 16])
def test_fp8_experts_round_as_their_twin_does(sizes, activation, parts, rank, each_tile, monkeypatch):
    from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts

    if INTERPRETED:
        round_as_hardware(monkeypatch)
    tokens, hidden, width = sizes
    probs, chosen = randn(tokens, 6).to(DEVICE).sigmoid().topk(3)
    up = values(3, parts * width, hidden, scale=hidden**-0.5) * (1 + values(3, parts * width, 1).abs())
    down = values(3, hidden, width, scale=width**-0.5) * (1 + values(3, hidden, 1).abs())
    factors = [Factors(*(it.to(up) for it in adapter_factors(*w.shape, 16)), 1.5) for w in (up, down)]
    x = values(tokens, hidden) * values(tokens, 1).exp()  # so that rows have different scales
    inputs = (x, chosen - 2, probs, up, down, activation, factors if rank else None)
    quantised = [to_fp8_rows(weight) for weight in (up, down)]
    fp8 = cache_of(Fp8Experts, *(part for it in quantised for part in (it.values, it.scale[..., 0])))
    found = fast_decode_experts(*inputs, as_a_graph_remembers(fp8)).float()
    rounded, exact = plain_decode_experts(*inputs, fp8).float(), plain_decode_experts(*inputs).float()
    # Rows weigh alike, or the largest would be most of each norm, and a few of its activations would decide.
    size = exact.norm(dim=1, keepdim=True).clamp(min=1e-20)
    found, rounded, exact = found / size, rounded / size, exact / size
    # A last bit of bf16 can move an activation by a whole step of FP8.
    margin = 100 if INTERPRETED else 2
    assert margin * (found - rounded).norm() < (exact - rounded).norm() < 0.1 * exact.norm()


@in_triton
@pytest.mark.parametrize(("experts", "top_k", "groups"), [(128, 6, 1), (12, 2, 1), (24, 5, 6)])
@pytest.mark.parametrize(("scores", "normalise"), [("sigmoid", True), ("softmax", True), ("softmax", False)])
def test_the_sampler_chooses_the_trainers_experts(experts, top_k, groups, scores, normalise):
    from omnigrpo.core.layers.moe.cuda.decode import fast_route

    spec = moe_spec(experts, top_k, scores, normalise, groups=groups, top_groups=min(groups, 2))
    logits, bias = (
        randn(19, experts).to(DEVICE),
        randn(experts, scale=0.2).to(DEVICE) - 1 if normalise else None,
    )
    found, expected = (
        torch.zeros_like(logits).scatter_(1, *choices)
        for choices in (
            fast_route(logits, bias, spec),
            route(logits, torch.eye(experts, device=DEVICE), bias, spec),
        )
    )
    torch.testing.assert_close(found, expected)


@in_triton
@pytest.mark.parametrize("scores", ["sigmoid", "softmax"])
def test_a_router_that_has_gone_nan_still_chooses_each_expert_at_most_once(scores):
    from omnigrpo.core.layers.moe.cuda.decode import fast_route

    chosen, probs = fast_route(values(1, 6).float().fill_(torch.nan), None, moe_spec(6, 3, scores))
    assert len(set(chosen[0].tolist()) & set(range(6))) == 3 and probs.isnan().all()


@in_triton
@pytest.mark.parametrize("vocab", [5120, 288, 77])
def test_block_masses_with_banned_blocks_and_a_low_temperature(vocab):
    from omnigrpo.core.kernels.cuda.block_logsumexp import fast_block_logsumexp

    logits = values(3, vocab, scale=5)
    logits[1, : vocab // 2], logits[2, 5] = -torch.inf, torch.nan
    found, expected = (
        fast_block_logsumexp(logits, 0.05, block_width(logits.shape[1])),
        plain_block_logsumexp(logits, 0.05),
    )
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-4)
