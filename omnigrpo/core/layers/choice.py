"""From a recipe's precision to the code that runs it here. Nothing falls back: it runs or is refused."""

from collections.abc import Callable

import torch
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.layers.moe.quantised import quantised_experts
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.formats import Format

type RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Arithmetic], Tensor]


def choose_kernels(format: Format, emulate: bool) -> tuple[Arithmetic, RunExperts]:
    if emulate:
        return Arithmetic(format), quantised_experts
    _require_hardware(format)
    if format.name == "fp8":
        from omnigrpo.core.layers.moe.cuda.fp8 import fp8_experts
        from omnigrpo.core.precision.cuda.fp8 import Fp8

        return Fp8(format), fp8_experts
    from omnigrpo.core.precision.cuda.blackwell import BlockScaled

    return BlockScaled(format), quantised_experts


def _require_hardware(format: Format) -> None:
    gpu = torch.cuda.is_available()
    if not gpu or torch.cuda.get_device_capability()[0] < format.first_capability:
        raise UserError(
            f"{format.name} needs a {format.first_generation} GPU or a later one, and this machine has "
            f"{torch.cuda.get_device_name() if gpu else 'no GPU'}. "
            "Set train.emulate_precision=true for its rounding without its speed, or change train.precision."
        )
