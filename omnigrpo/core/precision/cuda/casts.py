"""Casting to FP8 in two passes: one finds the peak, and one writes the values and their transpose.

Neither needs its input to exist. Both can make it as they go: by gathering tokens, by the experts'
activation, or as that activation's gradient.
"""

from dataclasses import dataclass
from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.activations import activated
from omnigrpo.core.kernels.cuda.tiles import silu_slope
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.precision.quantisers import TOP_EXPONENTS, Quantised

ALIGNMENT = FORMATS["fp8"].alignment
ROWS, COLUMNS = 64, 128


@dataclass(frozen=True)
class Source:
    """A contiguous matrix, or a stack of them, and what to make of it."""

    x: Tensor
    tokens: Tensor | None = None  # take these rows of x; -1 is a row of zeros
    weights: Tensor | None = None  # if set, cast x's activation times these, with zeros where `tokens` is -1
    upstream: Tensor | None = None  # if also set, cast x's gradient for this gradient of that product
    gated: bool = False  # the activation is SwiGLU, and not squared ReLU

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.x.shape[-2] if self.tokens is None else len(self.tokens)
        return rows, self.x.shape[-1] // (2 if self.gated and self.upstream is None else 1)


def find_peak(source: Source) -> Tensor:
    """The largest magnitude's fp32 bits. As integers they keep their order, with NaN above all."""
    return _measure(source, None)


def find_gradient_peak(source: Source) -> tuple[Tensor, Tensor]:
    """The same pass gives the gradient of the activation's weights."""
    rows, width = source.shape
    sums = source.x.new_empty((ceil(width / COLUMNS), rows), dtype=torch.float32)
    return _measure(source, sums), sums.sum(dim=0)


def cast(source: Source, peak: Tensor, element: torch.dtype, transposed: tuple[bool, ...]) -> list[Quantised]:
    """One result for each entry of `transposed`, padded with zeros to the alignment."""
    x, stack = source.x, source.x.shape[:-2]
    rows, width = (size + -size % ALIGNMENT for size in source.shape)
    outputs = {
        flag: x.new_empty((*stack, width, rows) if flag else (*stack, rows, width), dtype=element)
        for flag in transposed
    }
    scale = x.new_empty((), dtype=torch.float32)
    grid = (ceil(rows / ROWS), ceil(width / COLUMNS), stack.numel())
    _cast[grid](
        *vars(source).values(), peak, scale, outputs.get(False), outputs.get(True), source.shape[0], rows,
        source.shape[1], width, TOP_EXPONENTS[element], ROWS, COLUMNS,
    )  # fmt: skip
    return [Quantised(outputs[flag], scale) for flag in transposed]


def _measure(source: Source, sums: Tensor | None) -> Tensor:
    x, (rows, width) = source.x, source.shape
    peak = x.new_zeros((), dtype=torch.int32)
    rows *= x.shape[:-2].numel()
    grid = (ceil(rows / ROWS) * ceil(width / COLUMNS),)
    _find_peak[grid](*vars(source).values(), peak, sums, rows, width, ROWS, COLUMNS)
    return peak


@triton.jit
def _make_tile(
    x: tensor, tokens: tensor, weights: tensor, upstream: tensor, GATED: constexpr, row: tensor,
    column: tensor, rows: tensor, WIDTH: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Make a tile of the source, rounded as if it had been stored, and the terms of its weights' gradient."""
    live, taken = row < rows, row.to(tl.int64)
    if tokens is not None:
        token = tl.load(tokens + row, live, -1)
        live = token >= 0
        if weights is None:
            taken = token
    mask = live[:, None] & (column < WIDTH)[None, :]
    # SwiGLU's gradient is twice as wide as its output: the gate's, then up's.
    INNER: constexpr = WIDTH // 2 if GATED and upstream is not None else WIDTH
    within = (column % INNER if GATED else column)[None, :]
    at = taken[:, None] * (2 * INNER if GATED else INNER) + within
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    terms = values
    if weights is not None:
        weight = tl.load(weights + row, live, 0.0)[:, None]
        up = tl.load(x + at + INNER, mask, 0.0).to(tl.float32) if GATED else values
        active = activated(values, up, GATED)
        if upstream is None:
            values = active * weight
        else:
            grad = tl.load(upstream + taken[:, None] * INNER + within, mask, 0.0).to(tl.float32)
            if GATED:
                is_gate = (column < INNER)[None, :]
                slope = tl.where(is_gate, up * silu_slope(values), values * tl.sigmoid(values))
                active = tl.where(is_gate, active, 0.0)
            else:
                slope = 2 * tl.maximum(values, 0.0, tl.PropagateNan.ALL)
            values, terms = grad * weight * slope, grad * active
        values = values.to(x.dtype.element_ty).to(tl.float32)
    return values, terms


@triton.jit(do_not_specialize=["rows"])
def _find_peak(
    x: tensor, tokens: tensor, weights: tensor, upstream: tensor, GATED: constexpr, peak: tensor,
    sums: tensor, rows: tensor, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    down, across = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS)
    row, column = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    values, terms = _make_tile(x, tokens, weights, upstream, GATED, row, column, rows, WIDTH)
    tl.atomic_max(peak, tl.max(magnitude_bits(values)), sem="relaxed")
    if sums is not None:
        tl.store(sums + across * rows + row, tl.sum(terms, 1), row < rows)


@triton.jit
def magnitude_bits(x: tensor) -> tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(peak: tensor, TOP_EXPONENT: constexpr) -> tuple[tensor, tensor]:
    """From a peak's bits, the scale that the plain quantisers choose, and its inverse."""
    exponent = tl.maximum(((peak + 0x1FFFFF) >> 23) - TOP_EXPONENT, 1)
    scale = tl.where(peak < 0x7F800000, exponent << 23, 0x7FC00000)
    return scale.to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def _cast(
    x: tensor, tokens: tensor, weights: tensor, upstream: tensor, GATED: constexpr, peak: tensor,
    scale: tensor, straight: tensor, transposed: tensor, rows: tensor, padded_rows: tensor,
    WIDTH: constexpr, PADDED_WIDTH: constexpr, TOP_EXPONENT: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Programs go down the rows first, so the columns that are being gathered stay in the cache."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    matrix = tl.program_id(2).to(tl.int64)
    x += matrix * rows * WIDTH
    values, _ = _make_tile(x, tokens, weights, upstream, GATED, row, column, rows, WIDTH)
    factor, inverse = scale_for(tl.load(peak), TOP_EXPONENT)
    tl.store(scale, factor, tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0)
    values *= inverse
    first = matrix * padded_rows * PADDED_WIDTH
    mask = (row < padded_rows)[:, None] & (column < PADDED_WIDTH)[None, :]
    if straight is not None:
        at = row.to(tl.int64)[:, None] * PADDED_WIDTH + column[None, :]
        tl.store(straight + first + at, values.to(straight.dtype.element_ty), mask)
    if transposed is not None:
        at = column.to(tl.int64)[None, :] * padded_rows + row[:, None]
        tl.store(transposed + first + at, values.to(transposed.dtype.element_ty), mask)
