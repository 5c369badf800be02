"""RMS norms, computed in fp32 and returned in the input's precision."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from omnigrpo.core.kernels.dispatch import is_fast


class NormWeights(NamedTuple):
    weight: Tensor
    eps: float
    is_zero_centred: bool

    @property
    def gain(self) -> Tensor:
        return 1 + self.weight.float() if self.is_zero_centred else self.weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return grouped_rms_norm(x, weight, x.shape[-1], eps)


def grouped_rms_norm(x: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor:
    """Normalises each run of `group_size` channels by itself."""
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.norms import fast_rms_norm

        return fast_rms_norm(x, weight, group_size, eps)
    return plain_rms_norm(x, weight, group_size, eps)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises, and then multiplies by the SiLU of `gate`."""
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.norms import fast_rms_norm

        return fast_rms_norm(x, weight, x.shape[-1], eps, gate)
    return (rms_norm(x, weight, eps) * functional.silu(gate.float())).to(x.dtype)


def add_and_norm(residual: Tensor, added: Tensor, norm: NormWeights) -> Tensor:
    """Add to contiguous rows in place, and return their norm, with no gradient."""
    if is_fast(residual):
        from omnigrpo.core.kernels.cuda.norms import fast_add_and_norm

        return fast_add_and_norm(residual, added, *norm)
    return rms_norm(residual.add_(added), norm.gain, norm.eps)


def plain_rms_norm(x: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor:
    groups = functional.rms_norm(x.float().unflatten(-1, (-1, group_size)), (group_size,), eps=eps)
    return (groups.flatten(-2) * weight).to(x.dtype)
