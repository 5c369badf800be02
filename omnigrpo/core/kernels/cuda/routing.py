"""From a router's logits to each token's experts and their weights, in one kernel with no gradient."""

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
