"""What each kind of layer keeps between decoding steps, in the form that its kernels take."""

from typing import NamedTuple

from torch import Tensor


class KeyValues(NamedTuple):
    """One layer's cache. Slot s continues prompt s // (slots / prompts)."""

    of_prompts: Tensor  # [prompts, tokens, keys and values, heads, width]
    of_slots: Tensor  # [slots, tokens, keys and values, heads, width]


class ScanWeights(NamedTuple):
    conv_weight: Tensor  # [channels, taps]
    conv_bias: Tensor
    dt_bias: Tensor
    a_log: Tensor
    d: Tensor


class MambaState(NamedTuple):
    windows: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    states: Tensor  # [slots, heads, head width, state width], in fp32: a bf16 state drifts
    recent: Tensor  # [slots, tokens, channels + heads]: inputs that the fast twin has yet to add to `states`

    @property
    def inner(self) -> int:
        return self.states.shape[1] * self.states.shape[2]

    @property
    def groups(self) -> int:
        return (self.windows.shape[2] - self.inner) // (2 * self.states.shape[3])

    def split(self, zxbcdt: Tensor) -> tuple[Tensor, ...]:
        return zxbcdt.split([self.inner, self.windows.shape[2], self.states.shape[1]], dim=1)
