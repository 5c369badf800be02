"""Lending a trainer's GPU memory to an engine on the same GPUs."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor


def host_tensor(size: int, dtype: torch.dtype) -> Tensor:
    """Zeros that a GPU can reach directly. `pin_memory` would round their size up to a power of two."""
    tensor = torch.zeros(size, dtype=dtype)
    if torch.cuda.is_available() and size:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor, _unregister, tensor.untyped_storage()).atexit = False
    return tensor


def _unregister(storage: torch.UntypedStorage) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


class Offloadable:
    """Frees the storage under some tensors and brings it back in place, so every view of them stays valid."""

    def __init__(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._keep_values = keep_values
        self._copies: tuple[Tensor, ...] = ()  # made on first use and kept: pinning is slow
        self._away = False

    def offload(self) -> None:
        if self._away:
            return
        if self._keep_values:
            self._copies = self._copies or host_tensor(sum(self._sizes), torch.uint8).split(self._sizes)
            for copy, storage in zip(self._copies, self._storages, strict=True):
                copy.copy_(_as_bytes(storage))
        for storage in self._storages:
            storage.resize_(0)
        self._away = True

    def restore(self) -> None:
        if not self._away:
            return
        for storage, size in zip(self._storages, self._sizes, strict=True):
            storage.resize_(size)
        if self._keep_values:
            for copy, storage in zip(self._copies, self._storages, strict=True):
                _as_bytes(storage).copy_(copy)
        self._away = False


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
