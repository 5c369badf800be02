"""The experts' FP8 products. PyTorch's grouped one takes no E5M2, and cannot add to an fp32 sum."""

from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from omnigrpo.core.kernels.dispatch import has_small_shared_memory
from omnigrpo.core.layers.moe.copies import Copies
from omnigrpo.core.precision.quantisers import Quantised

TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 256, 128  # an expert's rows are padded to whole tiles either way
_TILE = {"BM": TILE_ROWS, "BN": TILE_COLUMNS, "BK": TILE_DEPTH, "num_warps": 8}


def grouped_product(rows: Quantised, weights: Quantised, copies: Copies) -> Tensor:
    """rows[e's] @ weights[e].T for each expert e. Rows after the last expert's are left unwritten."""
    experts, width, depth = weights.values.shape
    out = rows.values.new_empty((len(rows.values), width), dtype=torch.bfloat16)
    programs = torch.cuda.get_device_properties(out.device).multi_processor_count if out.is_cuda else 2
    _grouped[(programs,)](
        _tiles(rows.values, TILE_ROWS), _tiles(weights.values.flatten(0, 1), TILE_COLUMNS),
        _tiles(out, TILE_ROWS, TILE_COLUMNS // 2), rows.scale, weights.scale, copies.owners, copies.ends,
        experts, width, depth, **_TILE, num_stages=2 if has_small_shared_memory(out) else 3,
    )  # fmt: skip
    return out


def add_products(totals: Tensor, left: Quantised, right: Quantised, ends: Tensor) -> None:
    """totals[e] += left[:, e's] @ right[:, e's].T for each expert e."""
    experts, rows, columns = totals.shape
    _add[(ceil(columns / TILE_COLUMNS), ceil(rows / TILE_ROWS), experts)](
        totals, _tiles(left.values, TILE_ROWS), _tiles(right.values, TILE_COLUMNS), left.scale, right.scale,
        ends, rows, columns, **_TILE, num_stages=3 if has_small_shared_memory(totals) else 4,
    )  # fmt: skip


def _tiles(matrix: Tensor, rows: int, columns: int = TILE_DEPTH) -> TensorDescriptor:
    """The copy engine reads zeros beyond the matrix, and writes nothing there."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


@triton.jit
def _grouped(
    rows: tensor, weights: tensor, out: tensor, row_scale: tensor, weight_scale: tensor, owners: tensor,
    ends: tensor, EXPERTS: constexpr, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    scale = tl.load(row_scale) * tl.load(weight_scale)
    across = tl.cdiv(N, BN)
    tiles = tl.load(ends + EXPERTS - 1) // BM * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = tile // across * BM, tile % across * BN
        first = tl.load(owners + tile // across) * N
        product = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            product = tl.dot(rows.load([m, step * BK]), weights.load([first + n, step * BK]).T, product)
        # Half a tile at a time leaves shared memory for the next tile's operands.
        low, high = (product * scale).to(tl.bfloat16).reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        out.store([m, n], low)
        out.store([m, n + BN // 2], high)


@triton.jit
def _add(
    totals: tensor, left: tensor, right: tensor, left_scale: tensor, right_scale: tensor, ends: tensor,
    M: constexpr, N: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    expert, m, n = tl.program_id(2), tl.program_id(1) * BM, tl.program_id(0) * BN
    product = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert), BK):
        product = tl.dot(left.load([m, k]), right.load([n, k]).T, product)
    product *= tl.load(left_scale) * tl.load(right_scale)
    i, j = m + tl.arange(0, BM)[:, None], n + tl.arange(0, BN)[None, :]
    totals += expert.to(tl.int64) * M * N + (i * N + j)
    # Nobody else writes this tile. The atomic only spares reading it into registers.
    tl.atomic_add(totals, product, (i < M) & (j < N), sem="relaxed")
