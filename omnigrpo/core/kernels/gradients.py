"""Weight gradients, summed straight into Megatron's fp32 buffer instead of passing through bf16."""

from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast


def gradient_sum(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The fp32 tensor to add a weight's gradient to, and what its backward function then returns."""
    if hasattr(weight, "main_grad"):
        return weight.main_grad, None
    fresh = torch.zeros_like(weight, dtype=torch.float32)
    return fresh, fresh


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where total is fp32."""
    if is_fast(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def accumulating_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Its backward pass adds to the weight's gradient sum within the matrix product."""
    return _Linear.apply(x, weight, bias)


class AccumulatingLinear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return accumulating_linear(x, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # the parameter itself: a saved tensor may come back without `main_grad`
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows, grad_weight = grad.flatten(0, -2), None
        if needs_weight:
            total, grad_weight = gradient_sum(ctx.weight)
            add_product(total, rows.T, x.flatten(0, -2))
        return grad @ ctx.weight if needs_x else None, grad_weight, rows.sum(dim=0) if needs_bias else None
