"""What every layer's module builds on: the batches that it is given, and its norm.

Training cuts a row among the tensor-parallel ranks, which a batch of a few tokens cannot be. So in `infer`
each rank has all the tokens, and returns its part of a sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from omnigrpo.core.devices import compute_device
from omnigrpo.core.kernels.liger import liger_rms_norm
from omnigrpo.core.kernels.norms import NormWeights, rms_norm
from omnigrpo.core.kernels.recurrence import last_tokens
from omnigrpo.core.kernels.segments import Cursors, Segments
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.replay import Replay
from omnigrpo.core.layers.rope import Rope
from omnigrpo.core.layers.state import DeltaState, LayerCache, MambaState, write_states
from omnigrpo.core.precision.arithmetic import Arithmetic


@dataclass(kw_only=True)
class RowParams(PackedSeqParams):
    """A row in training. Megatron takes it for one sequence; these fields say what it really holds."""

    segments: Segments
    rope: Rope  # for this rank's tokens
    replay: Replay | None = None
    deepstack: Any = None  # see model/deepstack.py


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One pass of the Megatron engine through the layers."""

    groups: DecodeGroups
    dispatch: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]  # takes tokens to other ranks' experts
    width: int  # the most tokens that any DP replica brings to this pass
    rope: Rope
    # [tokens, MoE layers, top-k] zeros, if the choices are wanted. A rank fills in those that it makes.
    routed_experts: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Prefill(Batch):
    """Whole prompts, end to end. They go through the trainer's own kernels."""

    segments: Segments
    slots: Tensor  # [prompts, completions]
    cache_indices: tuple[Tensor, Tensor]  # each token's page, and its place within it

    def fork_states(self, state: MambaState | DeltaState, ends: Tensor, conv_inputs: Tensor) -> None:
        """Give each completion's slot the state that its prompt leaves, and the convolution's last inputs."""
        write_states(state.states, self.slots, ends[:, None])
        state.windows[self.slots] = last_tokens(conv_inputs, state.windows.shape[1], self.segments)[:, None]


@dataclass(frozen=True, kw_only=True)
class Decode(Batch):
    """One more token of some sequences."""

    cursors: Cursors


class LayerPart:
    """A module that is told its layer's spec and precision once Megatron has built it."""

    spec: Any
    arithmetic: Arithmetic | None = None  # None: the weights' own precision


class Layer(LayerPart):
    """Mixed into the Megatron layer whose `forward` trains it."""

    stack_field: ClassVar[str]  # of Megatron's HybridStackSubmodules
    norm_field: ClassVar[str]  # of the layer: the norm of its input

    @staticmethod
    def megatron_submodules(spec: Any, norm: type) -> Any:
        raise NotImplementedError

    @property
    def input_norm(self) -> NormWeights:
        return getattr(self, self.norm_field).weights

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """From the normed residual, return this rank's part of what the layer adds to it."""
        raise NotImplementedError

    def cache_weights(self, cache: LayerCache) -> None:
        """Fill in the cache's copies of this layer's weights, if it has any."""


def new_parameter(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=compute_device()))


def cut_by_heads(module: Any, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
    """Describe a module's own parameters to Megatron's checkpoints, as cut along their first axis."""
    own = dict(module.named_parameters(recurse=False))
    groups = {"tp_group": module.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
    return make_sharded_tensors_for_checkpoint(own, prefix, dict.fromkeys(own, 0), sharded_offsets, **groups)


class Norm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, **_: Any) -> None:
        super().__init__()
        self.eps, self.is_zero_centred = config.layernorm_epsilon, config.layernorm_zero_centered_gamma
        self.weight = new_parameter(config, hidden_size)
        # Each rank sees its own tokens or heads, so Megatron must add up their gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    @property
    def weights(self) -> NormWeights:
        return NormWeights(self.weight, self.eps, self.is_zero_centred)

    def infer(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weights.gain, self.eps)

    forward = infer


class LigerNorm(Norm):
    def forward(self, hidden: Tensor) -> Tensor:
        return liger_rms_norm(hidden, self.weights.gain, self.eps)
