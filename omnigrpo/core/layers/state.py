"""What each kind of layer keeps between decoding steps, in the form that its kernels take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LayerCache(NamedTuple):
    tensors: Sequence[Tensor]  # as the layer's spec lists them
    # Where they are. Decoding's kernels look here, so a CUDA graph stays good when the cache is made anew.
    addresses: Tensor


class KeyValues(NamedTuple):
    pages: Tensor  # [pages, tokens, keys and values, heads, width]
    addresses: Tensor


class Softmax(NamedTuple):
    """How attention weighs its keys."""

    scale: float | None = None  # None: 1 over the root of a head's width
    window: int = 0  # a token sees this many positions, with its own; 0: all
    sinks: Tensor | None = None  # for each head, the score of a key whose value is zero


USUAL_SOFTMAX = Softmax()


class Fp8Experts(NamedTuple):
    up: Tensor  # [experts, outputs, inputs]
    up_scales: Tensor  # [experts, outputs]
    down: Tensor
    down_scales: Tensor
    addresses: Tensor


def read_states(states: Tensor, slots: Tensor) -> Tensor:
    return states[slots].float().sum(dim=1)


def write_states(states: Tensor, slots: Tensor, values: Tensor) -> None:
    """Keep recurrent states rounded, and beside them what that loses. In bf16 alone they would drift."""
    rounded = values.to(states.dtype)
    states[slots] = torch.stack([rounded, (values - rounded).to(states.dtype)], dim=-4)


class ScanWeights(NamedTuple):
    conv_weight: Tensor  # [channels, taps]
    conv_bias: Tensor
    dt_bias: Tensor
    a_log: Tensor
    d: Tensor


class MambaState(NamedTuple):
    windows: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    states: Tensor  # [slots, 2, heads, head width, state width]: see `write_states`
    recent: Tensor  # [slots, tokens, channels + heads]: inputs that the fast twin has yet to add to `states`
    addresses: Tensor

    @property
    def inner(self) -> int:
        return self.states.shape[2] * self.states.shape[3]

    @property
    def groups(self) -> int:
        return (self.windows.shape[2] - self.inner) // (2 * self.states.shape[4])

    def split(self, zxbcdt: Tensor) -> tuple[Tensor, ...]:
        return zxbcdt.split([self.inner, self.windows.shape[2], self.states.shape[2]], dim=1)


class DeltaWeights(NamedTuple):
    conv_weight: Tensor  # [channels, taps]
    a_log: Tensor
    dt_bias: Tensor


class DeltaState(NamedTuple):
    windows: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    states: Tensor  # [slots, 2, value heads, key width, value width]
    recent: Tensor  # [slots, tokens, channels + value heads]
    addresses: Tensor
