"""The decoding kernels against their plain twins: in bf16 on a GPU, and otherwise in Triton's interpreter."""

import pytest
import torch

from omnigrpo.core.kernels.cached_attention import IDLE, Cursors, KeyValues, plain_attend_to_cache
from omnigrpo.core.kernels.held_experts import plain_held_experts
from omnigrpo.core.kernels.mamba_step import MambaState, ScanWeights, plain_mamba_step
from tests.core.kernels.test_fast import DEVICE, DTYPE, INTERPRETED, TOLERANCE, in_triton
from tests.support.kernels import randn


def values(*shape, scale=1.0):
    return randn(*shape, scale=scale).to(DEVICE, DTYPE)


def integers(*numbers):
    return torch.tensor(numbers, device=DEVICE)


def copied(cache):
    return type(cache)(*(tensor.clone() for tensor in cache))


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= TOLERANCE * theirs.float().norm()


@in_triton
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 32), (32, 2, 128)])
def test_attention_to_the_cache(heads, kv_heads, width):
    from omnigrpo.core.kernels.cuda.cached_attention import fast_attend_to_cache

    cache = KeyValues(values(2, 130, 2, kv_heads, width), values(6, 70, 2, kv_heads, width))
    cursors = Cursors(integers(4, IDLE, 0, 2), integers(130, 0, 1, 1), integers(69, -1, 0, 64))
    qkv, twin = [values(4, count, width) for count in (heads, kv_heads, kv_heads)], copied(cache)
    assert_close([fast_attend_to_cache(*qkv, cache, cursors)], [plain_attend_to_cache(*qkv, twin, cursors)])
    assert torch.equal(cache.of_slots, twin.of_slots)


@in_triton
@pytest.mark.parametrize("sizes", [(4, 2, 40, 12)] if INTERPRETED else [(64, 8, 64, 128), (4, 2, 40, 12)])
def test_mamba_step(sizes):
    from omnigrpo.core.kernels.cuda.mamba_step import fast_mamba_step

    heads, groups, width, state_width = sizes
    channels = heads * width + 2 * groups * state_width
    weights = ScanWeights(values(channels, 4, scale=0.5), values(channels), *values(3, heads))
    state = MambaState(values(5, 3, channels), values(5, heads, width, state_width).float())
    zxbcdt, slots, twin = values(3, heads * width + channels + heads), integers(3, IDLE, 0), copied(state)
    found, expected = (
        fast_mamba_step(zxbcdt, weights, state, slots),
        plain_mamba_step(zxbcdt, weights, twin, slots),
    )
    assert_close([found, *state], [expected, *twin])


@in_triton
@pytest.mark.parametrize("sizes", [(150, 72, 136)] if INTERPRETED else [(150, 72, 136), (700, 2688, 1856)])
def test_held_experts_leave_out_the_choices_of_other_ranks(sizes):
    from omnigrpo.core.kernels.cuda.held_experts import fast_held_experts

    tokens, hidden, width = sizes
    probs, chosen = randn(tokens, 6).to(DEVICE).sigmoid().topk(3)
    up, down = values(3, width, hidden, scale=hidden**-0.5), values(3, hidden, width, scale=width**-0.5)
    inputs = (values(tokens, hidden), chosen - 2, probs, up, down)
    assert_close([fast_held_experts(*inputs)], [plain_held_experts(*inputs)])
