"""Casting to MXFP8 in one pass, and to NVFP4 in two. They read a transpose in place, and pad as they go."""

import functools
from math import ceil
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.adam_state import HASH_FACTORS
from omnigrpo.core.precision.cuda.casts import magnitude_bits, scale_for
from omnigrpo.core.precision.quantisers import E4M3, MX_BLOCK, NV_BLOCK, Quantised, hadamard_matrix

TILE = 64


def fast_mxfp8(x: Tensor, shape: torch.Size) -> Quantised:
    """`shape` is that of x with its padding."""
    values = x.new_empty(shape, dtype=E4M3)
    scales = x.new_empty((*shape[:-1], shape[-1] // MX_BLOCK), dtype=torch.uint8)
    _mxfp8[_grid(shape)](values, scales, *_layout(x, shape), TILE, MX_BLOCK)
    return Quantised(values, None, scales.view(torch.float8_e8m0fnu))


def fast_nvfp4(
    x: Tensor, shape: torch.Size, rotated: bool, square_blocks: bool, stochastic: bool
) -> Quantised:
    values = x.new_empty((*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = x.new_empty((*shape[:-1], shape[-1] // NV_BLOCK), dtype=E4M3)
    peak, scale = x.new_zeros((), dtype=torch.int32), x.new_empty((), dtype=torch.float32)
    source = (_rotation(x.device) if rotated else None, *_layout(x, shape), TILE)
    _find_peak[_grid(shape)](peak, *source)
    _nvfp4[_grid(shape)](
        values, scales, scale, peak, *source, NV_BLOCK, square_blocks, stochastic, *HASH_FACTORS
    )
    return Quantised(values, scale, scales)


def _grid(shape: torch.Size) -> tuple[int, int, int]:
    return ceil(shape[-2] / TILE), ceil(shape[-1] / TILE), shape[:-2].numel()


def _layout(x: Tensor, shape: torch.Size) -> tuple[Any, ...]:
    return x, (x.stride(0) if x.ndim > 2 else 0, *x.stride()[-2:]), tuple(x.shape[-2:]), tuple(shape[-2:])


@functools.cache
def _rotation(device: torch.device) -> Tensor:
    """Of a whole tile."""
    return torch.block_diag(*[hadamard_matrix(device)] * (TILE // NV_BLOCK))


@triton.jit
def _load(rotation: tensor, x: tensor, strides: tensor, sizes: tensor, TILE: constexpr) -> tensor:
    steps = tl.arange(0, TILE)
    i = (tl.program_id(0).to(tl.int64) * TILE + steps)[:, None]
    j = (tl.program_id(1).to(tl.int64) * TILE + steps)[None, :]
    x += tl.program_id(2).to(tl.int64) * strides[0] + i * strides[1] + j * strides[2]
    tile = tl.load(x, (i < sizes[0]) & (j < sizes[1]), 0.0).to(tl.float32)
    if rotation is not None:  # bf16's values, and the rotation's quarters, are exact in tf32
        tile = tl.dot(tile, tl.load(rotation + steps[:, None] * TILE + steps[None, :]))
    return tile


@triton.jit
def _places(padded: tensor, TILE: constexpr, SHARED_BY: constexpr) -> tuple[tensor, tensor]:
    """This tile's offsets and mask, in an output with one entry to `SHARED_BY` values."""
    i = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    j = (tl.program_id(1) * (TILE // SHARED_BY) + tl.arange(0, TILE // SHARED_BY))[None, :]
    width = padded[1] // SHARED_BY
    return (tl.program_id(2).to(tl.int64) * padded[0] + i) * width + j, (i < padded[0]) & (j < width)


@triton.jit
def _mxfp8(
    values: tensor, scales: tensor, x: tensor, strides: tensor, sizes: tensor, padded: tensor,
    TILE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    blocks = _load(None, x, strides, sizes, TILE).reshape(TILE, TILE // BLOCK, BLOCK)
    scale, inverse = scale_for(tl.max(magnitude_bits(blocks), 2), 8)
    at, mask = _places(padded, TILE, 1)
    tl.store(values + at, (blocks * inverse[:, :, None]).reshape(TILE, TILE).to(tl.float8e4nv), mask)
    scale_at, scale_mask = _places(padded, TILE, BLOCK)
    tl.store(scales + scale_at, (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8), scale_mask)


@triton.jit
def _find_peak(
    peak: tensor, rotation: tensor, x: tensor, strides: tensor, sizes: tensor, padded: tensor, TILE: constexpr
) -> None:
    tl.atomic_max(peak, tl.max(magnitude_bits(_load(rotation, x, strides, sizes, TILE))), sem="relaxed")


@triton.jit
def _nvfp4(
    values: tensor, scales: tensor, scale: tensor, peak: tensor, rotation: tensor, x: tensor, strides: tensor,
    sizes: tensor, padded: tensor, TILE: constexpr, BLOCK: constexpr, SQUARE: constexpr,
    STOCHASTIC: constexpr, FIRST_FACTOR: constexpr, SECOND_FACTOR: constexpr,
) -> None:  # fmt: skip
    COUNT: constexpr = TILE // BLOCK
    blocks = _load(rotation, x, strides, sizes, TILE).reshape(TILE, COUNT, BLOCK)
    peaks, bits = tl.max(tl.abs(blocks), 2), tl.load(peak)
    if SQUARE:
        squares = tl.max(peaks.reshape(COUNT, BLOCK, COUNT), 1, keep_dims=True)
        peaks = squares.broadcast_to(COUNT, BLOCK, COUNT).reshape(TILE, COUNT)
    factor, inverse = scale_for(magnitude_bits(tl.div_rn(bits.to(tl.float32, bitcast=True), 6.0)), 8)
    tl.store(scale, factor, tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0)
    block_scales = (tl.div_rn(peaks, 6.0) * inverse).to(tl.float8e4nv)
    scale_at, scale_mask = _places(padded, TILE, BLOCK)
    tl.store(scales + scale_at, block_scales, scale_mask)
    divisors = block_scales.to(tl.float32)[:, :, None]
    scaled = tl.where(divisors > 0, tl.div_rn(blocks * inverse, divisors), 0.0).reshape(TILE, TILE)
    size = tl.abs(scaled)
    place = tl.minimum(tl.minimum(2 * size, size + 2), tl.minimum(size * 0.5 + 4, 7.0))
    if STOCHASTIC:
        noise = (_places(padded, TILE, 1)[0] + (bits & -0x10000)).to(tl.uint32) * FIRST_FACTOR
        noise = (noise ^ noise >> 15) * SECOND_FACTOR
        place = tl.minimum(tl.floor(place + (((noise ^ noise >> 15) >> 16) + 0.5) * 2**-16), 7.0)
    # Adding 2²³ rounds to a whole number, with ties to even, and leaves it in the lowest bits.
    codes = (place + 2.0**23).to(tl.int32, bitcast=True) & 7 | tl.where(scaled < 0, 8, 0)
    low, high = codes.reshape(TILE, TILE // 2, 2).split()
    at, mask = _places(padded, TILE, 2)
    tl.store(values + at, (low | high << 4).to(tl.uint8), mask)
