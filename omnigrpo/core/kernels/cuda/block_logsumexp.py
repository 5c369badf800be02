"""Each block's share of a softmax, in one read of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile

TILE = 4096


def fast_block_logsumexp(logits: Tensor, temperature: float, width: int) -> Tensor:
    out = logits.new_empty(len(logits), logits.shape[1] // width, dtype=torch.float32)
    _log_masses[(triton.cdiv(logits.numel(), TILE),)](
        logits.contiguous(), out, out.numel(), float(temperature), TILE // width, width
    )
    return out


@triton.jit(do_not_specialize=["blocks"])
def _log_masses(
    logits: tensor, out: tensor, blocks: tensor, temperature: tensor, BLOCKS: constexpr, WIDTH: constexpr
) -> None:
    first = tl.program_id(0) * BLOCKS
    tile = load_tile(logits + first.to(tl.int64) * WIDTH, blocks - first, WIDTH, WIDTH, BLOCKS, WIDTH)
    scaled = tile.to(tl.float32) / temperature
    top = tl.max(scaled, 1, keep_dims=True)
    top = tl.where(top == float("-inf"), 0.0, top)  # a filter can leave nothing of a block
    mass = tl.sum(tl.exp(scaled - top), 1, keep_dims=True)
    store_tile(out + first, top + tl.log(mass), blocks - first, 1, 1)
