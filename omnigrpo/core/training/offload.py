"""Keeps tensors on the host: the trainer's while an engine has its GPU, and the KL term's reference."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor


class _PinnedPages(mmap.mmap):
    """Host memory that a GPU can reach directly. `pin_memory` would round its size up to a power of two."""

    _unpin: Callable[[], object] | None = None

    def pin(self, address: int) -> None:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(address, len(self), 0))
        self._unpin = partial(runtime.cudaHostUnregister, address)

    def __del__(self) -> None:
        if self._unpin:
            self._unpin()


def host_tensor(size: int, dtype: torch.dtype) -> Tensor:
    """Return zeros in host memory, pinned if there is a GPU."""
    if not (size and torch.cuda.is_available()):
        return torch.zeros(size, dtype=dtype)
    pages = _PinnedPages(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).zero_()  # the driver would touch the pages on one thread
    pages.pin(tensor.data_ptr())
    return tensor


class Offloadable:
    """Frees the storage under some tensors and brings it back in place, so every view of them stays valid."""

    def __init__(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = list(storages.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._keep_values = keep_values
        self._copies: tuple[Tensor, ...] = ()  # made on first use and kept: pinning is slow
        self._offloaded = False

    def offload(self) -> None:
        if self._offloaded:
            return
        if self._keep_values:
            self._copies = self._copies or host_tensor(sum(self._sizes), torch.uint8).split(self._sizes)
            for copy, storage in zip(self._copies, self._storages, strict=True):
                copy.copy_(_as_bytes(storage))
        for storage in self._storages:
            storage.resize_(0)
        self._offloaded = True

    def restore(self) -> None:
        if not self._offloaded:
            return
        for storage, size in zip(self._storages, self._sizes, strict=True):
            storage.resize_(size)
        if self._keep_values:
            for copy, storage in zip(self._copies, self._storages, strict=True):
                _as_bytes(storage).copy_(copy)
        self._offloaded = False


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class ReferenceWeights:
    """Keeps the starting values of the trained tensors on the host, and swaps them in when asked."""

    def __init__(self, trained: Sequence[Tensor]) -> None:
        self._trained = trained
        self._on_host = [tensor.detach().to("cpu", copy=True) for tensor in trained]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, tensor in enumerate(self._trained):
            leaving = tensor.detach().to("cpu", copy=True)
            tensor.data.copy_(self._on_host[index])
            self._on_host[index] = leaving
