"""Routes and runs experts for decoding, with no gradient.

Each expert gets a few tokens and the time goes to reading its weights, so tokens are never sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor


def fast_choose(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    chosen, probs = logits.new_empty(tokens, top_k, dtype=torch.long), logits.new_empty(tokens, top_k)
    blocks = (triton.next_power_of_2(experts), triton.next_power_of_2(top_k))
    _choose[(tokens,)](logits, bias, chosen, probs, float(scale), experts, top_k, *blocks, num_warps=1)
    return chosen, probs


@triton.jit
def _choose(
    logits: tensor, bias: tensor, chosen: tensor, probs: tensor, scale: tensor,
    E: constexpr, TOP_K: constexpr, BE: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    token, experts, places = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    scores = tl.sigmoid(tl.load(logits + token * E + experts, experts < E, 0.0))
    swayed = scores + tl.load(bias + experts, experts < E, float("-inf"))
    swayed = tl.where(swayed == swayed, swayed, float("inf"))  # NaN wins, as in `topk`, and so shows
    winners, weights = tl.zeros((BK,), tl.int32), tl.zeros((BK,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(swayed, 0)
        winners = tl.where(places == place, best, winners)
        weights = tl.where(places == place, tl.sum(tl.where(experts == best, scores, 0.0)), weights)
        swayed = tl.where(experts == best, float("-inf"), swayed)
    tl.store(chosen + token * TOP_K + places, winners, places < TOP_K)
    tl.store(probs + token * TOP_K + places, weights * (scale / (tl.sum(weights) + 1e-20)), places < TOP_K)


LIST_BLOCK = 1024
PRODUCT = {"BM": 64, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 4}


def fast_held_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    (tokens, top_k), experts = chosen.shape, len(up)
    lists, counts = x.new_empty((experts, tokens), dtype=torch.int32), x.new_empty(experts, dtype=torch.int32)
    _list_choices[(experts,)](chosen.contiguous(), lists, counts, tokens, top_k, LIST_BLOCK)

    def product(inputs: Tensor, weight: Tensor, out: Tensor, scales: Tensor | None) -> Tensor:
        # The programs that read one tile of weights are neighbours, and find it in the L2 cache.
        grid = (triton.cdiv(tokens, PRODUCT["BM"]), triton.cdiv(weight.shape[1], PRODUCT["BN"]), experts)
        _product[grid](
            inputs, weight, scales, out, lists, counts, tokens, top_k, *weight.shape[1:], **PRODUCT
        )
        return out

    active = product(x.contiguous(), up, x.new_empty(tokens, top_k, up.shape[1]), probs.contiguous())
    return product(active, down, x.new_zeros(tokens, top_k, x.shape[1]), None).sum(dim=1)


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


@triton.jit(do_not_specialize=["tokens"])
def _product(
    inputs: tensor, weight: tensor, scales: tensor, out: tensor, lists: tensor, counts: tensor,
    tokens: tensor, TOP_K: constexpr, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """With `scales`, from a row for each token to its activations; without, from a row for each choice."""
    expert, count = tl.program_id(2), tl.load(counts + tl.program_id(2))
    if tl.program_id(0) * BM >= count:
        return
    m, n, k = (
        tl.program_id(0) * BM + tl.arange(0, BM),
        tl.program_id(1) * BN + tl.arange(0, BN),
        tl.arange(0, BK),
    )
    choices = tl.load(lists + expert * tokens + m, m < count, 0).to(tl.int64)
    inputs += (choices if scales is None else choices // TOP_K)[:, None] * K + k[None, :]
    weight += expert.to(tl.int64) * N * K + n[None, :] * K + k[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        left = tl.load(inputs + done, (m < count)[:, None] & (k < K - done)[None, :], 0.0)
        right = tl.load(weight + done, (n < N)[None, :] & (k < K - done)[:, None], 0.0)
        total = tl.dot(left, right, total)
    if scales is not None:
        rounded = total.to(out.dtype.element_ty).to(tl.float32)  # as the trainer's product is
        positive = tl.maximum(rounded, 0.0, tl.PropagateNan.ALL)
        total = positive * positive * tl.load(scales + choices)[:, None]
    tl.store(out + choices[:, None] * N + n[None, :], total, (m < count)[:, None] & (n < N)[None, :])
