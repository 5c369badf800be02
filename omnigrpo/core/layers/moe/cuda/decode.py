"""Routes and runs experts for decoding, with no gradient.

Each expert gets a few tokens and the time goes to reading its weights, so tokens are never sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.cuda.activations import GATING, activated, as_trained
from omnigrpo.core.kernels.cuda.tiles import located
from omnigrpo.core.layers.adapter import ExpertAdapters
from omnigrpo.core.layers.moe.cuda.adapters import MOST_RANK, for_rank
from omnigrpo.core.layers.moe.cuda.weight_gradient import tile_size
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.state import Fp8Experts
from omnigrpo.core.precision.cuda.casts import magnitude_bits, scale_for
from omnigrpo.core.precision.quantisers import E4M3

LIST_BLOCK = 1024
MOST_LOAD = 4  # times the mean


def product_tile(load: float, is_fp8: bool = False, is_gated: bool = False, rank: int = 0) -> dict[str, int]:
    """Return the tile for experts that get `load` tokens on average, as timed on an H200 with Omni's."""
    tokens = 16 if load <= 4 else 32 if load <= 16 else 64
    # Shared memory has no room for more stages beside a second tile of weights, or an adapter's.
    stages = 6 if tokens < 64 and not (is_gated or rank) else 4
    outputs, depth = 64 if is_gated or stages == 6 else 128, 128 if is_fp8 and not rank else 64
    tile = {"BM": tokens, "BN": outputs, "BK": depth, "num_warps": 4, "num_stages": stages}
    return for_rank(tile, rank, "BM")


def fast_route(logits: Tensor, bias: Tensor | None, spec: MoeSpec) -> tuple[Tensor, Tensor]:
    (tokens, experts), top_k = logits.shape, spec.top_k
    chosen, probs = logits.new_empty(tokens, top_k, dtype=torch.long), logits.new_empty(tokens, top_k)
    _route[(tokens,)](
        logits, bias, chosen, probs, float(spec.scale), spec.scores == "softmax", spec.normalise,
        experts, top_k, spec.groups, spec.top_groups, *map(triton.next_power_of_2, (experts, top_k)),
        num_warps=1,
    )  # fmt: skip
    return chosen, probs


def fast_decode_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    fp8: Fp8Experts | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    (tokens, top_k), experts = chosen.shape, len(up)
    lists, counts = x.new_empty((experts, tokens), dtype=torch.int32), x.new_empty(experts, dtype=torch.int32)
    _list_choices[(experts,)](chosen := chosen.contiguous(), lists, counts, tokens, top_k, LIST_BLOCK)

    def product(inputs: Tensor, out: Tensor, is_up: bool) -> Tensor:
        which, gated = 1 - is_up, is_up * GATING[activation]
        weight, adapter = (up, down)[which], adapters[which] if adapters else None
        (a, b, scale), rank = (adapter, adapter.b.shape[2]) if adapter else ((None, None, 0.0), 0)
        quantised: tuple[Tensor | None, ...] = None, None, None, None
        if fp8:
            weight, weight_scales = fp8[2 * which : 2 * which + 2]
            quantised = *_fp8_rows(inputs.flatten(0, -2)), weight_scales, fp8.addresses[2 * which :]
        tile = product_tile(tokens * top_k / experts, bool(fp8), bool(gated), rank)
        # The programs that read one tile of weights are neighbours, and find it in the L2 cache. An expert
        # with more tokens than they cover is taken in turns.
        covered = min(tokens, triton.cdiv(MOST_LOAD * tokens * top_k, experts))
        grid = (triton.cdiv(covered, tile["BM"]), triton.cdiv(out.shape[2], tile["BN"]), experts)
        sizes = (tokens, top_k, out.shape[2], weight.shape[2], rank, tile_size(rank, MOST_RANK))
        _product[grid](
            inputs, weight, *quantised, a, b, float(scale), probs.contiguous() if is_up else None,
            up_bias if is_up else None, out, lists, counts, *sizes, gated, **tile,
        )  # fmt: skip
        return out

    active = product(x.contiguous(), x.new_empty(tokens, top_k, down.shape[2]), is_up=True)
    outputs, out = product(active, x.new_empty(tokens, top_k, x.shape[1]), is_up=False), x.new_empty(x.shape)
    grid = tokens, triton.cdiv(x.shape[1], LIST_BLOCK)
    _sum_choices[grid](outputs, chosen, out, experts, top_k, x.shape[1], LIST_BLOCK)
    return out


def _fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(x, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32)
    _to_fp8_rows[(len(x),)](x, values, scales, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return values, scales


@triton.jit
def _route(
    logits: tensor, bias: tensor, chosen: tensor, probs: tensor, scale: tensor, SOFTMAX: constexpr,
    NORMALISE: constexpr, E: constexpr, TOP_K: constexpr, GROUPS: constexpr, TOP_GROUPS: constexpr,
    BE: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    token, experts, places = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    scores = tl.load(logits + token * E + experts, experts < E, float("-inf"))
    added = 0.0 if bias is None else tl.load(bias + experts, experts < E, 0.0)
    if SOFTMAX:
        scores = tl.exp(scores + added - tl.max(scores + added))
        scores /= tl.sum(scores)
        biased = scores
    else:
        scores = tl.sigmoid(scores)
        biased = scores + added
    biased = tl.where(biased == biased, biased, float("inf"))  # NaN wins, as in `topk`, and so shows
    biased = tl.where(experts < E, biased, float("-inf"))
    if TOP_GROUPS < GROUPS:
        biased = _in_best_groups(biased, experts, E // GROUPS, GROUPS, TOP_GROUPS)
    winners, weights = tl.zeros((BK,), tl.int32), tl.zeros((BK,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(biased, 0)
        winners = tl.where(places == place, best, winners)
        weights = tl.where(places == place, tl.sum(tl.where(experts == best, scores, 0.0)), weights)
        biased = tl.where(experts == best, float("-inf"), biased)
    if NORMALISE:
        scale = scale / (tl.sum(weights) + 1e-20)
    tl.store(chosen + token * TOP_K + places, winners, places < TOP_K)
    tl.store(probs + token * TOP_K + places, weights * scale, places < TOP_K)


@triton.jit
def _in_best_groups(
    biased: tensor, experts: tensor, SIZE: constexpr, GROUPS: constexpr, TOP_GROUPS: constexpr
) -> tensor:
    of_group, kept = tl.full(biased.shape, float("-inf"), tl.float32), experts < 0
    for group in tl.static_range(GROUPS):
        own = tl.where(experts // SIZE == group, biased, float("-inf"))
        two_best = tl.max(own) + tl.max(tl.where(experts == tl.argmax(own, 0), float("-inf"), own))
        of_group = tl.where(experts // SIZE == group, two_best, of_group)
    for _ in tl.static_range(TOP_GROUPS):
        kept |= experts // SIZE == tl.argmax(tl.where(kept, float("-inf"), of_group), 0) // SIZE
    return tl.where(kept, biased, float("-inf"))


@triton.jit(do_not_specialize=["tokens"])
def _list_choices(
    chosen: tensor, lists: tensor, counts: tensor, tokens: tensor, TOP_K: constexpr, BLOCK: constexpr
) -> None:
    """Where in `chosen` this program's expert stands. A token chooses it at most once."""
    expert, count = tl.program_id(0), 0
    for first in range(0, tokens * TOP_K, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        hits = (tl.load(chosen + choices, choices < tokens * TOP_K, -1) == expert).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(hits, 0) - 1, choices, hits > 0)
        count += tl.sum(hits)
    tl.store(counts + expert, count)


@triton.jit
def _to_fp8_rows(x: tensor, values: tensor, scales: tensor, K: constexpr, BK: constexpr) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    own = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
    scale, inverse = scale_for(tl.max(magnitude_bits(own)), 8)
    tl.store(values + row * K + k, (own * inverse).to(values.dtype.element_ty), k < K)
    tl.store(scales + row, scale)


@triton.jit
def _sum_choices(
    outputs: tensor, chosen: tensor, out: tensor, E: constexpr, TOP_K: constexpr, N: constexpr, BN: constexpr
) -> None:
    """Another rank's experts have left their rows unwritten."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    for place in tl.static_range(TOP_K):
        expert = tl.load(chosen + token * TOP_K + place)
        total += tl.load(
            outputs + (token * TOP_K + place) * N + n, (n < N) & (expert >= 0) & (expert < E), 0.0
        )
    tl.store(out + token * N + n, total, n < N)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    inputs: tensor, weight: tensor, rounded: tensor, input_scales: tensor, weight_scales: tensor,
    addresses: tensor, a: tensor, b: tensor, lora_scale: tensor, scales: tensor, bias: tensor, out: tensor,
    lists: tensor, counts: tensor, tokens: tensor, TOP_K: constexpr, N: constexpr, K: constexpr,
    R: constexpr, BR: constexpr, GATED: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """With `scales`, from a row for each token to its activations; without, from a row for each choice.

    Tiles are [outputs, tokens], as Hopper's products take 64 rows but as few as 16 columns. With adapters of
    rank R, each program multiplies by A again, which it finds in the L2 cache.
    """
    expert, count = tl.program_id(2), tl.load(counts + tl.program_id(2))
    n, k, r = tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK), tl.arange(0, BR)
    outputs, is_output = expert * (2 * N if GATED else N) + n[:, None], (n < N)[:, None]
    if addresses is not None:  # the weight is FP8
        weight, weight_scales = located(weight, addresses), located(weight_scales, addresses + 1)
    weight += outputs.to(tl.int64) * K + k[None, :]
    factor = (expert.to(tl.int64) * R + r[:, None]) * K + k[None, :]
    for first in range(tl.program_id(0) * BM, count, tl.num_programs(0) * BM):
        m = first + tl.arange(0, BM)
        choices = tl.load(lists + expert * tokens + m, m < count, 0).to(tl.int64)[None, :]
        rows, is_row = choices if scales is None else choices // TOP_K, (m < count)[None, :]
        total, up = tl.zeros((BN, BM), tl.float32), tl.zeros((BN, BM), tl.float32)
        low, places = tl.zeros((BR, BM), tl.float32), rows * K + k[:, None]
        for done in range(0, K, BK):
            is_deep = k < K - done
            has_input, mask = is_row & is_deep[:, None], is_output & is_deep[None, :]
            right = tl.load((inputs if rounded is None else rounded) + places + done, has_input, 0.0)
            total = tl.dot(tl.load(weight + done, mask, 0.0), right, total)
            if GATED:
                up = tl.dot(tl.load(weight + N * K + done, mask, 0.0), right, up)
            if R > 0:
                exact = right if rounded is None else tl.load(inputs + places + done, has_input, 0.0)
                low = tl.dot(tl.load(a + factor + done, (r < R)[:, None] & is_deep[None, :], 0.0), exact, low)
        if addresses is not None:
            row_scale = tl.load(input_scales + rows)
            total *= row_scale * tl.load(weight_scales + outputs, is_output, 0.0)
            up *= row_scale * tl.load(weight_scales + outputs + (N if GATED else 0), is_output, 0.0)
        if R > 0:
            shrunk, is_inside = (low * lora_scale).to(out.dtype.element_ty), is_output & (r < R)[None, :]
            wide = b + outputs.to(tl.int64) * R + r[None, :]
            total = tl.dot(tl.load(wide, is_inside, 0.0), shrunk, total.to(shrunk.dtype).to(tl.float32))
            if GATED:
                up = tl.dot(tl.load(wide + N * R, is_inside, 0.0), shrunk, up.to(shrunk.dtype).to(tl.float32))
        if scales is not None:
            total = as_trained(total, bias, outputs, is_output, out)
            up = as_trained(up, bias, outputs + (N if GATED else 0), is_output, out)
            total = activated(total, up, GATED) * tl.load(scales + choices)
        tl.store(out + choices * N + n[:, None], total, is_row & is_output)
