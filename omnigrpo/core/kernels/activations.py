"""Activation functions that PyTorch would run in several passes."""

from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast


def squared_relu(x: Tensor) -> Tensor:
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.activations import fast_squared_relu

        return fast_squared_relu(x)
    return x.relu().square()
