"""The linear layers of every mixer. Training and decoding both multiply through these, and nowhere else."""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor
from torch.nn.functional import linear

from omnigrpo.core.layers.module import LayerPart
from omnigrpo.core.precision.linear import quantised_linear


class _Linear(LayerPart):
    weight: Tensor
    bias: Tensor | None
    tp_group: Any

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """Multiply for training. Megatron's `forward` does the communication around this."""
        if self.arithmetic is None:
            return super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc]
        # We never use tensor parallelism without sequence parallelism.
        gather_from = options["tp_group"] if options["sequence_parallel"] else None
        product = quantised_linear(input, weight, self.arithmetic, gather_from)
        return product if bias is None else product + bias


class ColumnLinear(_Linear, ColumnParallelLinear):
    def infer(self, x: Tensor) -> Tensor:
        """Return this rank's columns. Sampling is in the weights' own precision, as vLLM's is."""
        return linear(x, self.weight, self.bias)


class RowLinear(_Linear, RowParallelLinear):
    def infer(self, x: Tensor) -> Tensor:
        """Return this rank's part of the sum, to which only the first adds the bias."""
        return linear(x, self.weight, None if self.tp_group.rank() else self.bias)
