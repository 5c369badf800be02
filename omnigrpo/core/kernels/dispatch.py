"""Which twin of a kernel runs."""

import torch
from torch import Tensor

AMPERE, HOPPER = 8, 9


def is_fast(tensor: Tensor) -> bool:
    """The fast twins are for bf16 on CUDA. fp32 is asked for to be exact, so it takes the plain ones."""
    return (
        tensor.is_cuda
        and tensor.dtype == torch.bfloat16
        and torch.cuda.get_device_properties(tensor.device).major >= AMPERE
    )


def is_hopper(tensor: Tensor) -> bool:
    """Some Triton kernels replace PyTorch's only where they were measured to be faster."""
    return tensor.is_cuda and torch.cuda.get_device_properties(tensor.device).major == HOPPER
