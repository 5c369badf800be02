"""A linear layer whose three products, one forward and two backward, take quantised operands."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from omnigrpo.core.kernels.collectives import gather_rows, scatter_sums
from omnigrpo.core.kernels.gradients import gradient_sum
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.quantisers import Quantised
from omnigrpo.core.precision.weight_cache import cast_weight


def quantised_linear(
    x: Tensor, weight: Tensor, arithmetic: Arithmetic, group: ProcessGroup | None = None
) -> Tensor:
    """x @ weight.T. With a `group`, of all its ranks' tokens, as sequence parallelism asks."""
    learns = torch.is_grad_enabled() and weight.requires_grad
    return _Linear.apply(x.flatten(0, -2), weight, arithmetic, group, learns).unflatten(
        0, (-1, *x.shape[1:-1])
    )


def unpadded(product: Tensor, rows: int, columns: int) -> Tensor:
    return product if product.shape == (rows, columns) else product[:rows, :columns].clone()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, arithmetic: Arithmetic, group: ProcessGroup | None, learns: bool
    ) -> Tensor:
        ctx.weight, ctx.arithmetic, ctx.group = weight, arithmetic, group
        tokens = gather_rows(x, group) if group else x
        if learns and not group:
            rows, columns = arithmetic.cast_both(tokens, "input")
            ctx.save_for_backward(columns.values, columns.scale, columns.block_scales)
        else:
            # All ranks' tokens take more room than one's, even quantised, so they are gathered again.
            rows = arithmetic.cast(tokens, "input")
            ctx.save_for_backward(x if learns else None)
        return unpadded(
            arithmetic.multiply(rows, cast_weight(weight, arithmetic)[0]), len(tokens), len(weight)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, arithmetic, group = ctx.weight, ctx.arithmetic, ctx.group
        grad_weight = None
        if ctx.needs_input_grad[1]:
            rows, columns = arithmetic.cast_both(grad, "gradient")
            saved = ctx.saved_tensors
            x = (
                arithmetic.cast_transposed(gather_rows(saved[0], group), "input")
                if group
                else Quantised(*saved)
            )
            total, grad_weight = gradient_sum(weight)
            arithmetic.add_product(total, columns, x)
        else:
            rows = arithmetic.cast(grad, "gradient")
        grad_x = arithmetic.multiply(rows, cast_weight(weight, arithmetic)[1])
        grad_x = unpadded(grad_x, len(grad), weight.shape[1])
        return scatter_sums(grad_x, group) if group else grad_x, grad_weight, None, None, None
