"""A LoRA adapter's parameters on one rank, and its products for a dense linear layer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Factors(NamedTuple):
    """The adapters of a rank's experts: a [experts, rank, inputs], b [experts, outputs, rank]."""

    a: Tensor
    b: Tensor
    scale: float

    @property
    def transposed(self) -> "Factors":
        return Factors(self.b.mT, self.a.mT, self.scale)

    def of_expert(self, expert: int, x: Tensor) -> Tensor:
        return linear(linear(x, self.a[expert]) * self.scale, self.b[expert])


type ExpertAdapters = tuple[Factors, Factors] | None  # of the up projection and of the down projection


class Adapter(nn.Module):
    """Adds `scale * b @ a` to a weight. A fused weight has an A for each of its layers, laid end to end."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, owners: Tensor | None = None) -> None:
        """`owners` [outputs, fused layers] is 1 where a row of the weight belongs to a layer."""
        super().__init__()
        self.a, self.b, self.scale, self._owners = nn.Parameter(a), nn.Parameter(b), scale, owners

    @property
    def factors(self) -> Factors:
        return Factors(self.a, self.b, self.scale)

    def forward(self, product: Tensor, x: Tensor) -> Tensor:
        """Return the weight's product with x, plus the adapter's."""
        return self.expand(product, self.shrink(x))

    def shrink(self, x: Tensor) -> Tensor:
        return linear(x, self.a)

    def expand(self, product: Tensor, shrunk: Tensor) -> Tensor:
        b = self.b if self._owners is None else (self._owners[:, :, None] * self.b[:, None]).flatten(1)
        if not torch.is_grad_enabled():
            product = product.contiguous()
            product.view(-1, len(b)).addmm_(shrunk.flatten(0, -2), b.T, alpha=self.scale)
            return product
        return torch.addmm(product.flatten(0, -2), shrunk.flatten(0, -2), b.T, alpha=self.scale).view_as(
            product
        )
