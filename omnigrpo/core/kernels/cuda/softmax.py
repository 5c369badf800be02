"""The two passes over a chunk of logits, in fp32 and with no copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

BLOCK = 4096


def fast_normalisers(logits: Tensor, temperature: float) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _logsumexp[(len(logits),)](logits, out, 1 / temperature, logits.shape[1], BLOCK, num_warps=8)
    return out


def fast_slopes(logits: Tensor, labels: Tensor, normalisers: Tensor, temperature: float) -> Tensor:
    grid = (len(logits), triton.cdiv(logits.shape[1], BLOCK))
    _slopes[grid](logits, labels, normalisers, 1 / temperature, logits.shape[1], BLOCK, num_warps=8)
    return logits


@triton.jit
def _logsumexp(logits: tensor, out: tensor, scale: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest, total = -1e30, 0.0
    for first in tl.range(0, WIDTH, BLOCK, num_stages=3):
        columns = first + tl.arange(0, BLOCK)
        values = (
            tl.load(logits + row * WIDTH + columns, columns < WIDTH, float("-inf")).to(tl.float32) * scale
        )
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    tl.store(out + row, largest + tl.log(total))


@triton.jit(do_not_specialize_on_alignment=["labels", "normalisers"])
def _slopes(
    logits: tensor, labels: tensor, normalisers: tensor, scale: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row * WIDTH + columns
    probs = tl.exp(tl.load(logits, columns < WIDTH).to(tl.float32) * scale - tl.load(normalisers + row))
    is_label = (columns == tl.load(labels + row)).to(tl.float32)
    tl.store(logits, (is_label - probs) * scale, columns < WIDTH)
