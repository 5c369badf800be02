"""The two passes over a chunk of logits, in fp32 and with no copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

BLOCK = 2048
_RUN = tl.constexpr(8)  # logits that one thread loads at once


def fast_normalisers(logits: Tensor, temperature: float) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _logsumexp[(len(logits),)](logits, out, 1 / temperature, logits.shape[1], 2 * BLOCK, num_warps=8)
    return out


def fast_slopes(logits: Tensor, labels: Tensor, normalisers: Tensor, temperature: float) -> Tensor:
    programs = len(logits) * triton.cdiv(logits.shape[1], BLOCK)
    _slopes[(programs,)](logits, labels, normalisers, 1 / temperature, logits.shape[1], BLOCK)
    return logits


@triton.jit
def _logsumexp(logits: tensor, out: tensor, scale: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    """Each thread keeps running sums of its own, and the threads meet only at the end."""
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK // _RUN)[:, None] * _RUN
    largest, total = tl.full((BLOCK // _RUN,), -1e30, tl.float32), tl.zeros((BLOCK // _RUN,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + block + tl.arange(0, _RUN)[None, :]
        values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, float("-inf"))
        values = values.to(tl.float32) * scale
        new_largest = tl.maximum(largest, tl.max(values, 1))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest[:, None]), 1)
        largest = new_largest
    top = tl.max(largest)
    tl.store(out + row, top + tl.log(tl.sum(total * tl.exp(largest - top))))


@triton.jit(do_not_specialize_on_alignment=["labels", "normalisers"])
def _slopes(
    logits: tensor, labels: tensor, normalisers: tensor, scale: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    logits += row * WIDTH + columns
    probs = tl.exp(tl.load(logits, columns < WIDTH).to(tl.float32) * scale - tl.load(normalisers + row))
    is_label = (columns == tl.load(labels + row)).to(tl.float32)
    tl.store(logits, (is_label - probs) * scale, columns < WIDTH)
