"""Chooses the code that runs a recipe's low precision here. Nothing falls back: it runs or is refused."""

import torch

from omnigrpo.core.errors import UserError
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.formats import FORMATS, Format
from omnigrpo.core.recipes.train import TrainSettings


def choose_arithmetic(settings: TrainSettings) -> Arithmetic | None:
    if not (format := FORMATS.get(settings.precision)):
        return None
    if settings.emulate_precision:
        return Arithmetic(format)
    _require_hardware(format)
    if format.name == "fp8":
        from omnigrpo.core.precision.cuda.fp8 import Fp8

        return Fp8(format)
    from omnigrpo.core.precision.cuda.blackwell import BlockScaled

    return BlockScaled(format)


def _require_hardware(format: Format) -> None:
    gpu = torch.cuda.is_available()
    if not gpu or torch.cuda.get_device_capability()[0] < format.first_capability:
        raise UserError(
            f"{format.name} needs a {format.first_generation} GPU or a later one, and this machine has "
            f"{torch.cuda.get_device_name() if gpu else 'no GPU'}. "
            "Set train.emulate_precision=true for its rounding without its speed, or change train.precision."
        )
