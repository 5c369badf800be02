"""Rounds fp32 weights to bf16, for LoRA's merges and the exports of fp32 trainings."""

import torch
from torch import Tensor

_DROPPED_BITS = 16


def round_stochastically(matrix: Tensor, seed: int) -> Tensor:
    """Round fp32 to bf16 without bias, overwriting it. A value that bf16 holds stays as it is.

    Rounding to the nearest would undo every change of less than half a step.
    The noise is a row's number plus a column's: that is pairwise independent, and the same on any device.
    """
    generator, step = torch.Generator().manual_seed(seed), 1 << _DROPPED_BITS
    rows, columns = (
        torch.randint(step, (size,), generator=generator, dtype=torch.int32).to(matrix.device)
        for size in matrix.shape[-2:]
    )
    noise = (rows[:, None] + columns).bitwise_and_(step - 1)
    return matrix.view(torch.int32).add_(noise).bitwise_and_(-step).view(torch.float32).bfloat16()
