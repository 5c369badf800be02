"""Activation functions that PyTorch would run in several passes."""

from torch import Tensor
from torch.nn.functional import silu

from omnigrpo.core.kernels import CLAMP, GATE_SLOPE, Activation
from omnigrpo.core.kernels.dispatch import is_fast


def mlp_activation(x: Tensor, is_gated: bool) -> Tensor:
    """Apply SwiGLU, to rows that hold the gate and then `up`, or else squared ReLU."""
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.activations import fast_activation

        return fast_activation(x, "swiglu" if is_gated else "squared_relu")
    if is_gated:
        gate, up = x.chunk(2, dim=-1)
        return silu(gate) * up
    return x.relu().square()


def plain_activate(x: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    """Activate in fp32, and scale each row by its weight. SwiGLU's rows hold the gate, then `up`."""
    if activation == "swiglu":
        gate, up = x.float().chunk(2, dim=-1)
        return (silu(gate) * up * weights).to(x.dtype)
    if activation == "clamped_swiglu":
        gate, up = x.float().clamp(max=CLAMP).chunk(2, dim=-1)
        return (gate * (GATE_SLOPE * gate).sigmoid() * (up.clamp(min=-CLAMP) + 1) * weights).to(x.dtype)
    return (x.float().relu().square() * weights).to(x.dtype)
