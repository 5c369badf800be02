"""Mamba2 one token at a time, from the state that a prompt leaves."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.segments import IDLE, Cursors
from omnigrpo.core.layers.state import MambaState, ScanWeights, read_states, write_states


def mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, cursors: Cursors) -> Tensor:
    """Moves each row's slot on by a token. Returns the gated output [rows, inner]; zeros for an idle row."""
    if is_fast(zxbcdt):
        from omnigrpo.core.layers.mamba.cuda.decode import fast_mamba_step

        return fast_mamba_step(zxbcdt, weights, state, cursors)
    return plain_mamba_step(zxbcdt, weights, state, cursors.slots)


def plain_mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, slots: Tensor) -> Tensor:
    out, rows = zxbcdt.new_zeros(len(slots), state.inner), (slots != IDLE).nonzero()[:, 0]
    (z, raw_xbc, raw_dt), slots = state.split(zxbcdt[rows]), slots[rows]
    inputs = torch.cat([state.windows[slots], raw_xbc[:, None]], dim=1)
    x, b, c = _convolve(inputs.mT, weights, state)
    dt, log_decay = _steps(raw_dt, weights, state)
    states = (
        read_states(state.states, slots).unflatten(1, (state.groups, -1)) * log_decay.exp()[..., None, None]
    )
    states += (x * dt[..., None])[..., None] * b[:, :, None, None]
    write_states(state.states, slots, states.flatten(1, 2))
    state.windows[slots] = inputs[:, 1:]
    y = torch.einsum("tghpn,tgn->tghp", states, c) + x * weights.d.view(state.groups, -1, 1)
    return out.index_copy_(0, rows, (y.flatten(1) * silu(z.float())).to(out.dtype))


def _convolve(windows: Tensor, weights: ScanWeights, state: MambaState) -> tuple[Tensor, ...]:
    """From [tokens, channels, taps] to x [tokens, group, head, width] and B, C [tokens, group, state]."""
    xbc = silu((windows * weights.conv_weight.float()).sum(-1) + weights.conv_bias)
    head_dim, state_dim = state.states.shape[3:]
    x = xbc[:, : state.inner].unflatten(1, (state.groups, -1, head_dim))
    return x, *xbc[:, state.inner :].unflatten(1, (2, state.groups, state_dim)).unbind(1)


def _steps(raw_dt: Tensor, weights: ScanWeights, state: MambaState) -> tuple[Tensor, Tensor]:
    """The time step and the logarithm of the decay, both [tokens, group, head]."""
    dt = softplus(raw_dt.float() + weights.dt_bias)
    log_decay = dt * -weights.a_log.float().exp()
    return dt.unflatten(1, (state.groups, -1)), log_decay.unflatten(1, (state.groups, -1))
