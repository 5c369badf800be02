"""The hot operations, each with a plain PyTorch twin that is also the CPU path."""

from typing import Literal

type Activation = Literal["squared_relu", "swiglu"]  # here, as a layer's spec names one and loads no torch
