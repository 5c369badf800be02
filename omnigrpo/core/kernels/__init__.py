"""The hot operations, each with a plain PyTorch twin that is also the CPU path."""

from typing import Literal

# These are here because a layer's spec names them, and loads no torch.
type Activation = Literal["squared_relu", "swiglu", "clamped_swiglu"]
# The last is (up + 1) * gate * sigmoid(GATE_SLOPE * gate), with the gate below CLAMP and `up` within it.
CLAMP, GATE_SLOPE = 7.0, 1.702
