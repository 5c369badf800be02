"""AdamW's state for one flat slice of a parameter, in full or compact form.

Compact state takes 6 bytes a parameter in place of 12. A bf16 weight is the top half of its fp32 master, so
only the 16 bits that remain are kept, and nothing is lost. The moments are bf16, rounded up or down at
random: rounded to nearest, a second moment that moves by 0.1% a step would never move at all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from omnigrpo.core.seeds import derive_seed

HASH_FACTORS = (0x9E3779B1, 0x85EBCA6B)


def hashed(numbers: Tensor) -> Tensor:
    """Return 32 random-looking bits for each int64."""
    for factor in HASH_FACTORS:
        numbers = numbers * factor & 0xFFFFFFFF
        numbers ^= numbers >> 15
    return numbers


@dataclass(frozen=True)
class AdamStep:
    number: int  # from 1
    lr: float
    beta1: float
    beta2: float
    eps: float
    clip: float  # gradients are multiplied by this

    @property
    def seed(self) -> int:
        return derive_seed("rounding", self.number) % 2**30


@dataclass(frozen=True, eq=False)
class AdamSlice:
    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    extension: Tensor | None  # of a bf16 weight: its fp32 master, or as int16 the rest of that
    weight_decay: float
    start: int  # within the parameter, so that its replicas round alike however they are cut

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.weight))

    def master(self) -> Tensor:
        if self.extension is None:
            return self.weight
        extension = self.extension.to(self.weight.device)
        if extension.dtype == torch.float32:
            return extension
        return (self.weight.float().view(torch.int32) + extension).view(torch.float32)

    def set_master(self, master: Tensor) -> None:
        if self.extension is not None and self.extension.dtype == torch.int16:
            bits = master.view(torch.int32)
            rounded = (bits + 0x8000) & -0x10000
            master = rounded.view(torch.float32)
            self.extension.copy_((bits - rounded).to(torch.int16))
        elif self.extension is not None:
            self.extension.copy_(master)
        self.weight.copy_(master)
