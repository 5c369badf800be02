"""How a format's products are made. This class is the emulation, and the twin of the native ones."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from omnigrpo.core.precision.formats import Format
from omnigrpo.core.precision.quantisers import E4M3, E5M2, Quantised, hadamard, to_fp8, to_mxfp8, to_nvfp4

type Role = Literal["input", "weight", "gradient"]


@dataclass(frozen=True)
class Arithmetic:
    """Operands are padded with zeros to the format's alignment, so products may be larger than asked for."""

    format: Format
    has_grouped_products: ClassVar[bool] = False  # for all of a rank's experts at once

    def cast(self, x: Tensor, role: Role) -> Quantised:
        """For a product that sums over the columns of x."""
        return self._quantise(x, self._aligned(x, role), role, over_tokens=False)

    def cast_transposed(self, x: Tensor, role: Role) -> Quantised:
        """For one that sums over its rows."""
        return self._quantise(x.mT, self._aligned(x, role)[::-1], role, over_tokens=role != "weight")

    def cast_both(self, x: Tensor, role: Role) -> tuple[Quantised, Quantised]:
        return self.cast(x, role), self.cast_transposed(x, role)

    def multiply(self, left: Quantised, right: Quantised, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """left @ right.T, summed in fp32."""
        a, b = left.dequantised(), right.dequantised().T
        if a.is_cuda:  # the same numbers, on tensor cores
            return torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32).to(dtype)
        return (a @ b).to(dtype)

    def add_product(self, total: Tensor, left: Quantised, right: Quantised) -> None:
        total += self.multiply(left, right, torch.float32)[: total.shape[0], : total.shape[1]]

    def _aligned(self, x: Tensor, role: Role) -> tuple[int, int]:
        rows, columns = x.shape[-2:]
        multiple = self.format.alignment if role == "weight" else self.format.token_alignment
        return rows + -rows % multiple, columns + -columns % self.format.alignment

    def _quantise(self, x: Tensor, sizes: tuple[int, int], role: Role, over_tokens: bool) -> Quantised:
        x = pad(x, (0, sizes[1] - x.shape[-1], 0, sizes[0] - x.shape[-2])).contiguous()
        if self.format.name == "fp8":
            return to_fp8(x, fp8_element(role))
        if self.format.name == "mxfp8":
            return to_mxfp8(x)
        return to_nvfp4(
            hadamard(x) if over_tokens else x, square_blocks=role == "weight", stochastic=role == "gradient"
        )


def fp8_element(role: Role) -> torch.dtype:
    """With one scale to a tensor, gradients need range more than they need a third bit."""
    return E5M2 if role == "gradient" else E4M3
