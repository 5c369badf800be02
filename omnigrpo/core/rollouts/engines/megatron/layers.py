"""A Megatron layer's forward pass for sampling, read from its weights.

Training cuts a row among the tensor-parallel ranks, which a batch of a few tokens cannot be. Here each has
all the tokens, and returns its part of a sum.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear, pad, silu

from omnigrpo.core.kernels.activations import squared_relu
from omnigrpo.core.kernels.norms import grouped_rms_norm, rms_norm
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.moe.decode_dispatchers import Dispatcher
from omnigrpo.core.layers.moe.kernels import choose_experts, held_experts
from omnigrpo.core.layers.rope import Rotation, rotate
from omnigrpo.core.layers.spec import LanguageShape
from omnigrpo.core.layers.state import ScanWeights
from omnigrpo.core.rollouts.engines.megatron.kv_cache import Pass


@dataclass(frozen=True)
class Layers:
    shape: LanguageShape
    peers: DecodeGroups
    dispatch: Dispatcher

    def norm(self, module: Any, x: Tensor) -> Tensor:
        return rms_norm(x, module.weight, self.shape.norm_eps)

    def mamba(self, module: Any, x: Tensor, trip: Pass, layer: int) -> Tensor:
        mixer = module.mixer
        weights = ScanWeights(
            mixer.conv1d_weight[:, 0], mixer.conv1d_bias, mixer.dt_bias, mixer.A_log, mixer.D
        )
        gated = trip.scan(layer, linear(self.norm(module.norm, x), mixer.in_proj.weight), weights)
        normed = grouped_rms_norm(gated, mixer.norm.weight, mixer.norm.group_size, mixer.norm.eps)
        return linear(normed, mixer.out_proj.weight)

    def attention(self, module: Any, x: Tensor, trip: Pass, layer: int, rotation: Rotation | None) -> Tensor:
        weights = module.self_attention
        q, k, v = self._own_heads(linear(self.norm(module.input_layernorm, x), weights.linear_qkv.weight))
        if rotation:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        return linear(trip.attend(layer, q, k, v).flatten(1), weights.linear_proj.weight)

    def dense(self, module: Any, x: Tensor) -> Tensor:
        return self._mlp(module.mlp, self.norm(module.pre_mlp_layernorm, x))

    def mixture(self, module: Any, x: Tensor, width: int) -> Tensor:
        x = self.norm(module.pre_mlp_layernorm, x)
        out, tp = self._mlp(module.mlp.shared_experts, x), self.peers.tp
        if tp.size() == self.peers.ep.size():  # the experts' ranks have these tokens already
            return out + self._held_experts(module.mlp, x)
        share = -(-width // tp.size())
        own = slice(tp.rank() * share, (tp.rank() + 1) * share)
        tokens = pad(x[own], (0, 0, 0, share - len(x[own])))
        out[own] += self.dispatch(tokens, partial(self._held_experts, module.mlp))[: len(x[own])]
        return out

    def _own_heads(self, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Megatron lays out each KV head's queries, key and value together, and cuts the whole evenly."""
        shape, tp = self.shape, self.peers.tp
        queries, sharers = shape.heads // shape.kv_heads, max(1, tp.size() // shape.kv_heads)
        if sharers > 1:
            fused = self.peers.joined(fused).chunk(shape.kv_heads, dim=1)[tp.rank() // sharers]
        heads = fused.unflatten(1, (-1, queries + 2, shape.head_dim))
        q = heads[:, :, :queries].flatten(1, 2).chunk(sharers, dim=1)[tp.rank() % sharers]
        return q, heads[:, :, queries], heads[:, :, queries + 1]

    def _mlp(self, mlp: Any, x: Tensor) -> Tensor:
        hidden = linear(x, mlp.linear_fc1.weight)
        if self.shape.gated_mlp:
            gate, up = hidden.chunk(2, dim=1)
            return linear(silu(gate) * up, mlp.linear_fc2.weight)
        return linear(squared_relu(hidden), mlp.linear_fc2.weight)

    def _held_experts(self, mixture: Any, x: Tensor) -> Tensor:
        assert self.shape.moe
        router, experts = mixture.router, mixture.experts
        chosen, probs = choose_experts(
            x, router.weight, router.expert_bias, self.shape.moe.top_k, self.shape.moe.scale
        )
        first = self.peers.ep.rank() * len(experts.up)
        return held_experts(x, chosen - first, probs, experts.up, experts.down)
