"""One rank's part of a policy, from token ids to logits. It copies no weight, so it is never stale."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding, linear

from omnigrpo.core.groups import Prompt
from omnigrpo.core.kernels.segments import index_tensor
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.moe.decode_dispatchers import dispatcher
from omnigrpo.core.layers.rope import Rotation, rotation_at
from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, MOE
from omnigrpo.core.model.image_features import ImageFeatures
from omnigrpo.core.model.policy import Policy
from omnigrpo.core.recipes.generation import DispatcherName
from omnigrpo.core.rollouts.engines.megatron.kv_cache import Pass
from omnigrpo.core.rollouts.engines.megatron.layers import Layers


class Decoder:
    def __init__(self, policy: Policy, dispatch: DispatcherName) -> None:
        self.peers, self.shape = DecodeGroups(), policy.family.language
        self._family, self._language = policy.family, policy.language
        self._modules = list(self._language.decoder.layers)
        self.pattern = "".join(self.shape.pattern[module.layer_number - 1] for module in self._modules)
        self.like = torch.empty(0, dtype=policy.config.params_dtype, device=policy.device)
        self._layers = Layers(self.shape, self.peers, dispatcher(dispatch, self.peers.ep, policy.device.type))
        self._image_features = _image_features(policy, self.peers)

    @property
    def has_head(self) -> bool:
        return self._language.post_process

    def embed(self, token_ids: Tensor) -> Tensor:
        """On a later pipeline stage, only room for what the one before will send."""
        if not self._language.pre_process:
            return self.like.new_empty(len(token_ids), self.shape.hidden)
        weight = self._language.embedding.word_embeddings.weight
        if self.peers.tp.size() == 1:
            return embedding(token_ids, weight)
        is_own = token_ids // len(weight) == self.peers.tp.rank()
        return self.peers.summed(embedding(token_ids % len(weight), weight) * is_own[:, None])

    def embed_prompts(self, prompts: Sequence[Prompt]) -> Tensor:
        ids, device = [token for prompt in prompts for token in prompt.token_ids], self.like.device
        hidden = self.embed(index_tensor(ids, device))
        if self._image_features and (media := [image for prompt in prompts for image in prompt.media]):
            places = [place for place, token in enumerate(ids) if token == self._family.image_token_id]
            hidden.index_copy_(0, index_tensor(places, device), self._image_features(media))
        return hidden

    def run(self, hidden: Tensor, trip: Pass) -> Tensor:
        stages = self.peers.pp
        if not self._language.pre_process:
            dist.recv(hidden, group=stages, group_src=stages.rank() - 1)
        rotation = rotation_at(trip.positions, self.shape)
        for layer in range(len(self.pattern)):
            hidden = hidden + self.peers.summed(self._run_layer(layer, hidden, trip, rotation))
        if not self.has_head:
            dist.send(hidden, group=stages, group_dst=stages.rank() + 1)
        return hidden

    def dummy_moe_forward(self, width: int) -> None:
        """Take part in another lane's prefill."""
        for kind, module in zip(self.pattern, self._modules, strict=True):
            if kind == MOE:
                self._layers.mixture(module, self.like.new_zeros(1, self.shape.hidden), width)

    def logits(self, hidden: Tensor) -> Tensor:
        language = self._language
        tied = language.share_embeddings_and_output_weights
        weight = language.shared_embedding_or_output_weight() if tied else language.output_layer.weight
        return self.peers.joined(linear(self._layers.norm(language.decoder.final_norm, hidden), weight))

    def _run_layer(self, layer: int, hidden: Tensor, trip: Pass, rotation: Rotation | None) -> Tensor:
        kind, module = self.pattern[layer], self._modules[layer]
        if kind == MAMBA:
            return self._layers.mamba(module, hidden, trip, layer)
        if kind == ATTENTION:
            return self._layers.attention(module, hidden, trip, layer, rotation)
        if kind == MLP:
            return self._layers.dense(module, hidden)
        return self._layers.mixture(module, hidden, trip.width)


def _image_features(policy: Policy, peers: DecodeGroups) -> Any:
    """The trainer's own where the same ranks share a prompt, so that a frozen tower sees an image once."""
    if policy.vision is None or policy.config.context_parallel_size == 1:
        return policy.image_features
    return ImageFeatures(policy.vision, policy.family.capabilities, policy.family.language.hidden, peers.tp)
