"""FP8 on Hopper and later: our casts, and cuBLAS for the products."""

import torch
from torch import Tensor

from omnigrpo.core.precision.arithmetic import Arithmetic, Role, fp8_element
from omnigrpo.core.precision.cuda.casts import Source, cast, find_peak
from omnigrpo.core.precision.quantisers import Quantised

STRAIGHT, TRANSPOSED, BOTH = (False,), (True,), (False, True)


class Fp8(Arithmetic):
    has_grouped_products = True

    def cast(self, x: Tensor, role: Role) -> Quantised:
        return _cast(x, role, STRAIGHT)[0]

    def cast_transposed(self, x: Tensor, role: Role) -> Quantised:
        return _cast(x, role, TRANSPOSED)[0]

    def cast_both(self, x: Tensor, role: Role) -> tuple[Quantised, Quantised]:
        straight, transposed = _cast(x, role, BOTH)
        return straight, transposed

    def multiply(self, left: Quantised, right: Quantised, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Hopper sums in fewer bits than fp32. That costs a twentieth of what rounding the operands does."""
        assert left.scale is not None and right.scale is not None
        return torch._scaled_mm(
            left.values, right.values.T, left.scale, right.scale, out_dtype=dtype, use_fast_accum=True
        )


def _cast(x: Tensor, role: Role, transposed: tuple[bool, ...]) -> list[Quantised]:
    source = Source(x.contiguous())
    return cast(source, find_peak(source), fp8_element(role), transposed)
