"""Chooses the device that this process computes on, and the dtype for a precision setting."""

import ctypes

import torch

from omnigrpo.core.recipes.train import Precision, weight_precision


def compute_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def trim_host_memory() -> None:
    """Give freed memory back to the system. glibc would keep it, in a heap for each thread."""
    ctypes.CDLL(None).malloc_trim(0)


def resolve_dtype(precision: Precision) -> torch.dtype:
    if precision == "auto":
        # Without bf16 instructions a CPU emulates them, several times slower than fp32.
        native = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if native else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[weight_precision(precision)]
