"""The linear layers of every mixer, for both training and decoding."""

from typing import Any

from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
from torch import Tensor
from torch.nn.functional import linear

from omnigrpo.core.layers.adapter import Adapter
from omnigrpo.core.layers.module import LayerPart
from omnigrpo.core.precision.linear import quantised_linear


class _Linear(LayerPart):
    weight: Tensor
    bias: Tensor | None
    weight_adapter: Adapter | None
    tp_group: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight_adapter = None

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """Multiply for training. Megatron's `forward` does the communication around this."""
        # We never use tensor parallelism without sequence parallelism.
        gather_from = options["tp_group"] if options["sequence_parallel"] else None
        if self.arithmetic is None:
            product = super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc]
        else:
            product = quantised_linear(input, weight, self.arithmetic, gather_from)
            product = product if bias is None else product + bias
        if self.weight_adapter is None:
            return product
        shrunk = self.weight_adapter.shrink(input)  # before the gather, which is then of a few columns
        if gather_from:
            shrunk = gather_from_sequence_parallel_region(shrunk, group=gather_from)
        return self.weight_adapter.expand(product, shrunk)

    def _infer(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = linear(x, self.weight, bias)
        return self.weight_adapter(product, x) if self.weight_adapter else product


class ColumnLinear(_Linear, ColumnParallelLinear):
    def infer(self, x: Tensor) -> Tensor:
        """Return this rank's columns. Sampling is in the weights' own precision, as vLLM's is."""
        return self._infer(x, self.bias)


class RowLinear(_Linear, RowParallelLinear):
    def infer(self, x: Tensor) -> Tensor:
        """Return this rank's part of the sum, to which only the first adds the bias."""
        return self._infer(x, None if self.tp_group.rank() else self.bias)
