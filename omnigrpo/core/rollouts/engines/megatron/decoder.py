"""Runs one rank's part of a policy from token ids to logits. It reads the policy's own weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding, linear

from omnigrpo.core.groups import Prompt
from omnigrpo.core.kernels.norms import add_and_norm
from omnigrpo.core.kernels.segments import Cursors, Segments, index_tensor
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.module import Batch, Decode, Prefill
from omnigrpo.core.layers.moe.decode_dispatchers import dispatcher
from omnigrpo.core.layers.rope import Rope, joined_positions
from omnigrpo.core.model.image_features import ImageFeatures
from omnigrpo.core.model.policy import Policy
from omnigrpo.core.recipes.generation import DispatcherName
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.sequences import SequenceGroup

type _Additions = dict[
    int, tuple[Tensor, Tensor]
]  # deepstack's: after a layer, the tokens and their features


class Decoder:
    def __init__(self, policy: Policy, dispatch: DispatcherName) -> None:
        self.groups, self.family, self._model = DecodeGroups(), policy.family, policy.language
        self.layers = list(self._model.decoder.layers)
        self.like = torch.empty(0, dtype=policy.config.params_dtype, device=policy.device)
        self._dispatch = dispatcher(dispatch, self.groups.ep, policy.device.type)
        # The trainer's own where the same ranks share a prompt, so that a frozen tower sees an image once.
        self._image_features: Any = policy.image_features
        if policy.vision and policy.config.context_parallel_size > 1:
            self._image_features = ImageFeatures(policy.vision, policy.family, self.groups.tp)

    @property
    def has_head(self) -> bool:
        return self._model.post_process

    def prefill(
        self, groups: Sequence[SequenceGroup], width: int, cache: KvCache, routes: Tensor | None
    ) -> Tensor:
        """Return the hidden state of each token of the groups' prompts, and fill the cache and `routes`."""
        prompts, device, size = (
            [it.request.prompt for it in groups],
            self.like.device,
            cache.costs.page_tokens,
        )
        lengths = tuple(len(prompt.token_ids) for prompt in prompts)
        indices = [torch.arange(length) for length in lengths]
        pages = [torch.tensor(it.prompt_pages)[own // size] for it, own in zip(groups, indices, strict=True)]
        batch = Prefill(
            **self._common(width, index_tensor(joined_positions([it.positions for it in prompts]), device)),
            routed_experts=routes,
            segments=Segments.of_roots(lengths),
            slots=index_tensor([group.slots for group in groups], device),
            cache_indices=(
                index_tensor(torch.cat(pages), device),
                index_tensor(torch.cat(indices) % size, device),
            ),
        )
        hidden, deepstack = self._embed_prompts(prompts)
        return self._run(hidden, batch, cache, deepstack)

    def decode(
        self, token_ids: Tensor, positions: Tensor, cursors: Cursors, cache: KvCache, routes: Tensor | None
    ) -> Tensor:
        batch = Decode(**self._common(len(token_ids), positions), routed_experts=routes, cursors=cursors)
        return self._run(self._embed(token_ids), batch, cache, {})

    def dummy_moe_forward(self, width: int, cache: KvCache) -> None:
        """Run this rank's experts on a dummy token, so that another DP replica's prefill completes."""
        batch = Batch(**self._common(width, self.like))
        for layer, own_cache in zip(self.layers, cache.by_layer, strict=True):
            if layer.spec.has_experts:
                layer.infer(self.like.new_zeros(1, layer.spec.hidden), batch, own_cache)

    def cache_weights(self, cache: KvCache) -> None:
        for layer, own_cache in zip(self.layers, cache.by_layer, strict=True):
            layer.cache_weights(own_cache)

    def weight_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._model.parameters()]

    def logits(self, hidden: Tensor) -> Tensor:
        model = self._model
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        return self.groups.gather_columns(linear(model.decoder.final_norm.infer(hidden), weight))

    def _common(self, width: int, positions: Tensor) -> dict[str, Any]:
        return {"groups": self.groups, "dispatch": self._dispatch, "width": width, "rope": Rope(positions)}

    def _run(self, hidden: Tensor, batch: Batch, cache: KvCache, deepstack: _Additions) -> Tensor:
        stages = self.groups.pp
        if not self._model.pre_process:
            dist.recv(hidden, group=stages, group_src=stages.rank() - 1)
        added = torch.zeros_like(hidden)  # a layer's output joins the residual in the next one's norm
        for layer, own_cache in zip(self.layers, cache.by_layer, strict=True):
            x = add_and_norm(hidden, added, layer.input_norm)
            added = self.groups.all_reduce(layer.infer(x, batch, own_cache))
            if features := deepstack.get(layer.layer_number - 1):
                added.index_add_(0, *features)
        hidden += added
        if not self.has_head:
            dist.send(hidden, group=stages, group_dst=stages.rank() + 1)
        return hidden

    def _embed(self, token_ids: Tensor) -> Tensor:
        """Embed tokens. A later pipeline stage only makes room for what the one before will send."""
        if not self._model.pre_process:
            return self.like.new_empty(len(token_ids), self.family.language.hidden)
        weight = self._model.embedding.word_embeddings.weight
        if self.groups.tp.size() == 1:
            return embedding(token_ids, weight)
        is_own = token_ids // len(weight) == self.groups.tp.rank()
        return self.groups.all_reduce(embedding(token_ids % len(weight), weight) * is_own[:, None])

    def _embed_prompts(self, prompts: Sequence[Prompt]) -> tuple[Tensor, _Additions]:
        ids, device = [token for prompt in prompts for token in prompt.token_ids], self.like.device
        hidden = self._embed(index_tensor(ids, device))
        if not (self._image_features and (media := [image for prompt in prompts for image in prompt.media])):
            return hidden, {}
        image_token, language = self.family.image_token_id, self.family.language
        places = index_tensor([index for index, token in enumerate(ids) if token == image_token], device)
        first, *further = self._image_features(media).split(language.hidden, dim=1)
        additions = {
            layer: (places, own) for layer, own in zip(language.deepstack_layers, further, strict=True)
        }
        return hidden.index_copy_(0, places, first), additions
