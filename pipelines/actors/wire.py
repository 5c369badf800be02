"""Tensors as NumPy bytes, which Ray passes through shared memory instead of pickling."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch

type WireBucket = list[tuple[str, torch.dtype, np.ndarray]]


def to_wire(tensors: Iterable[tuple[str, torch.Tensor]]) -> WireBucket:
    return [
        (name, tensor.dtype, tensor.contiguous().cpu().view(torch.uint8).numpy()) for name, tensor in tensors
    ]


def from_wire(bucket: WireBucket) -> list[tuple[str, torch.Tensor]]:
    with warnings.catch_warnings(action="ignore"):  # that the memory is read-only; we only read it
        return [(name, torch.from_numpy(data).view(dtype)) for name, dtype, data in bucket]
