"""Which twin of a kernel runs."""

import torch
from torch import Tensor

AMPERE = 8


def is_fast(tensor: Tensor) -> bool:
    """The fast twins are for bf16 on CUDA. fp32 is asked for to be exact, so it takes the plain ones."""
    return (
        tensor.is_cuda
        and tensor.dtype == torch.bfloat16
        and torch.cuda.get_device_properties(tensor.device).major >= AMPERE
    )
