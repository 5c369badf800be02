"""The starting model, for the KL term. Its weights wait on the host and are swapped in to be used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor


class ReferenceWeights:
    def __init__(self, trained: Sequence[Tensor]) -> None:
        """Remembers the present values of the tensors that training will change."""
        self._trained = trained
        self._waiting = [tensor.detach().to("cpu", copy=True) for tensor in trained]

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
            tensor.data.copy_(self._waiting[index])
            self._waiting[index] = leaving
