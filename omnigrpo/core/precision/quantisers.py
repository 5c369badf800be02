"""Rounding to each format, along the last axis, which is the one that a product sums over.

Every scale of a whole tensor is a power of two. It then moves exponents only, so short of underflow a token
rounds alike whichever tokens share its row, and every quantised value is exact in bf16.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omnigrpo.core.kernels.adam_state import hashed

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TOP_EXPONENTS = {E4M3: 8, E5M2: 15}  # the largest value of each is 1.75 x 2 to this power
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MX_BLOCK, NV_BLOCK = 32, 16
_SIGNS = (1, -1, 1, 1, -1, -1, -1, 1, 1, 1, -1, 1, -1, 1, -1, -1)  # any will do, if both operands share them


@dataclass(frozen=True)
class Quantised:
    values: Tensor  # FP8, or bytes of two E2M1 codes with the first in the low half
    scale: Tensor | None = None  # of the whole tensor
    block_scales: Tensor | None = None

    def select_rows(self, index: int | slice) -> "Quantised":
        """Index the first axis."""
        blocks = None if self.block_scales is None else self.block_scales[index]
        return replace(self, values=self.values[index], block_scales=blocks)

    def select_columns(self, span: slice) -> "Quantised":
        """Slice the last axis, in whole blocks."""
        packed = self.values.dtype == torch.uint8
        block, per_byte = (NV_BLOCK, 2) if packed else (MX_BLOCK, 1)
        values = self.values[:, span.start // per_byte : span.stop // per_byte]
        if self.block_scales is None:
            return replace(self, values=values)
        return Quantised(values, self.scale, self.block_scales[:, span.start // block : span.stop // block])

    def dequantised(self) -> Tensor:
        values = _from_e2m1(self.values) if self.values.dtype == torch.uint8 else self.values.float()
        if (blocks := self.block_scales) is not None:
            values = (values.unflatten(-1, (blocks.shape[-1], -1)) * blocks.float()[..., None]).flatten(-2)
        return values if self.scale is None else values * self.scale


def to_fp8(x: Tensor, element: torch.dtype) -> Quantised:
    scale = _scale_for(x.abs().amax().float(), element)
    return Quantised((x.float() / scale).to(element), scale)


def to_fp8_rows(x: Tensor) -> Quantised:
    scales = _scale_for(torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True).float(), E4M3)
    return Quantised((x / scales.to(x.dtype)).to(E4M3), scales)  # exact in bf16, as they are powers of two


def to_mxfp8(x: Tensor) -> Quantised:
    """Quantise to MXFP8. Scales are rounded up, as NVIDIA's are, so that no block's largest is clipped."""
    blocks = x.float().unflatten(-1, (-1, MX_BLOCK))
    scales = _scale_for(blocks.abs().amax(dim=-1), E4M3)
    values = (blocks / scales[..., None]).to(E4M3).flatten(-2)
    return Quantised(values, None, scales.to(torch.float8_e8m0fnu))


def to_nvfp4(x: Tensor, *, square_blocks: bool = False, stochastic: bool = False) -> Quantised:
    """Quantise to NVFP4. Square blocks round a weight and its transpose alike; `stochastic` is unbiased."""
    blocks = x.float().unflatten(-1, (-1, NV_BLOCK))
    peaks = blocks.abs().amax(dim=-1)
    if square_blocks:
        peaks = peaks.unflatten(-2, (-1, NV_BLOCK)).amax(dim=-2).repeat_interleave(NV_BLOCK, dim=-2)
    peak, largest = peaks.amax(), peaks.new_full((), E2M1_VALUES[-1])  # a GPU divides by a scalar inexactly
    scale = _scale_for(peak / largest, E4M3)
    block_scales = (peaks / largest / scale).to(E4M3)
    scaled = (blocks / (block_scales.float() * scale)[..., None]).nan_to_num(0, 0, 0).flatten(-2)
    return Quantised(_to_e2m1(scaled, _noise(scaled, peak) if stochastic else None), scale, block_scales)


def hadamard(x: Tensor) -> Tensor:
    """Spreads each block's outlier over the block. It is orthogonal, so it cancels in a product of two."""
    return (x.float().unflatten(-1, (-1, NV_BLOCK)) @ hadamard_matrix(x.device)).flatten(-2)


@functools.cache
def hadamard_matrix(device: torch.device) -> Tensor:
    matrix = pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < NV_BLOCK:
        matrix = torch.kron(matrix, pair)
    return (torch.tensor(_SIGNS)[:, None] * matrix / NV_BLOCK**0.5).to(device)


def _scale_for(peak: Tensor, element: torch.dtype) -> Tensor:
    """The least power of two that brings `peak` within range, or NaN, so that an overflow stays visible."""
    exponent = (peak.view(torch.int32) + 0x1FFFFF) >> 23  # a mantissa above 1.75 carries
    scale = ((exponent - TOP_EXPONENTS[element]).clamp(min=1) << 23).view(torch.float32)
    return scale.where(peak.isfinite(), torch.nan)


def _to_e2m1(x: Tensor, noise: Tensor | None) -> Tensor:
    size = x.abs()
    place = (2 * size).minimum(size + 2).minimum(size / 2 + 4)  # among E2M1_VALUES, with its fraction
    codes = (place.round() if noise is None else (place + noise).floor()).clamp(max=7).to(torch.uint8)
    codes |= (x < 0).to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4


def _from_e2m1(packed: Tensor) -> Tensor:
    values = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], device=packed.device)
    return values[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()]


def _noise(like: Tensor, peak: Tensor) -> Tensor:
    """Uniform below 1. The data seed it, so a resumed run rounds as an unbroken one does."""
    seed = peak.view(torch.int32) & -0x10000  # the low bits depend on the order of a Hadamard sum
    noise = hashed(torch.arange(like.numel(), device=like.device).view(like.shape) + seed)
    return ((noise >> 16) + 0.5) / 2**16
