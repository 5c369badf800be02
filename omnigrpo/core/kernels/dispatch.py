"""Which twin of a kernel runs."""

import torch
from torch import Tensor

AMPERE, HOPPER = 8, 9


def is_fast(tensor: Tensor) -> bool:
    """Whether the fast kernels take this tensor: bf16, on Ampere or later. fp32 is meant to be exact."""
    return (
        tensor.is_cuda
        and tensor.dtype == torch.bfloat16
        and torch.cuda.get_device_properties(tensor.device).major >= AMPERE
    )


def has_small_shared_memory(tensor: Tensor) -> bool:
    """Whether a program has 99 KiB of it, as on RTX cards, and not an A100's 163 KiB or more."""
    if not tensor.is_cuda:
        return False
    gpu = torch.cuda.get_device_properties(tensor.device)
    return gpu.shared_memory_per_block_optin < 163 * 1024  # type: ignore[attr-defined]  # not in torch's stubs


def is_hopper(tensor: Tensor) -> bool:
    """Whether the tensor is on Hopper, where some Triton kernels were measured to beat PyTorch's."""
    return tensor.is_cuda and torch.cuda.get_device_properties(tensor.device).major == HOPPER
