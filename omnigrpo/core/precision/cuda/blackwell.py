"""MXFP8 and NVFP4 on Blackwell's tensor cores: our casts, and PyTorch's scaled product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType, pad, scaled_mm

from omnigrpo.core.precision.arithmetic import Arithmetic, Role
from omnigrpo.core.precision.cuda.block_casts import fast_mxfp8, fast_nvfp4
from omnigrpo.core.precision.quantisers import Quantised

_TILE_ROWS, _TILE_COLUMNS, _LANES = 128, 4, 32


class BlockScaled(Arithmetic):
    def multiply(self, left: Quantised, right: Quantised, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        (a, a_scales, recipe), (b, b_scales, _) = _operand(left), _operand(right)
        layout = [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE][: len(recipe)]
        return scaled_mm(a, b.T, a_scales, recipe, b_scales, recipe, layout, layout, output_dtype=dtype)

    def _quantise(self, x: Tensor, sizes: tuple[int, int], role: Role, over_tokens: bool) -> Quantised:
        shape = torch.Size((*x.shape[:-2], *sizes))
        if self.format.name == "mxfp8":
            return fast_mxfp8(x, shape)
        return fast_nvfp4(
            x, shape, over_tokens, square_blocks=role == "weight", stochastic=role == "gradient"
        )


def swizzled(scales: Tensor) -> Tensor:
    """The tensor cores' order: tiles of 128 rows by 4 blocks, in which rows 32 apart lie side by side."""
    rows, columns = scales.shape
    padded = pad(scales.view(torch.uint8), (0, -columns % _TILE_COLUMNS, 0, -rows % _TILE_ROWS))
    tiles = padded.reshape(-1, _TILE_ROWS // _LANES, _LANES, padded.shape[1] // _TILE_COLUMNS, _TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


def _operand(x: Quantised) -> tuple[Tensor, list[Tensor], list[Any]]:
    assert x.block_scales is not None
    values, blocks = x.values.contiguous(), swizzled(x.block_scales)
    if x.scale is None:
        return values, [blocks], [ScalingType.BlockWise1x32]
    return (
        values.view(torch.float4_e2m1fn_x2),
        [blocks, x.scale],
        [ScalingType.BlockWise1x16, ScalingType.TensorWise],
    )
