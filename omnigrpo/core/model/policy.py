"""One rank's part of the whole model: a packed row in, its completions' logprobs out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from omnigrpo.core.devices import compute_device, resolve_dtype
from omnigrpo.core.families.adapters import Adapters
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.vision import VisionEncoder, vision_part
from omnigrpo.core.kernels.gradients import AccumulatingLinear
from omnigrpo.core.kernels.liger import liger_token_logprobs, require_liger
from omnigrpo.core.kernels.logprobs import PredictGrad, token_logprobs
from omnigrpo.core.kernels.segments import to_device
from omnigrpo.core.layers.module import RowParams
from omnigrpo.core.layers.replay import Replay
from omnigrpo.core.layers.rope import Rope
from omnigrpo.core.model.context_parallel import cp_slice, gather_cp_slices, places_within
from omnigrpo.core.model.deepstack import Deepstack
from omnigrpo.core.model.image_features import ImageFeatures
from omnigrpo.core.model.image_windows import Encode, plan_windows
from omnigrpo.core.model.language_model import build_language_model
from omnigrpo.core.model.lora import attach_adapters
from omnigrpo.core.model.rows import Row
from omnigrpo.core.model.shards import ModelShards, language_shards, vision_shards
from omnigrpo.core.recipes.train import Part, TrainSettings


@dataclass(frozen=True)
class Distribution:
    """What the sampler did to its logits before it reported a logprob. The default is nothing."""

    temperature: float = 1.0
    banned: tuple[int, ...] = ()


class Policy(MegatronModule):
    """Building one is collective. Its weights are not yet set, and its adapters are zero."""

    def __init__(self, family: Family, settings: TrainSettings, distribution: Distribution) -> None:
        if settings.liger.rms_norm or settings.liger.cross_entropy:
            require_liger()
        dtype = resolve_dtype(settings.precision)
        language = build_language_model(family.language, settings, dtype)
        super().__init__(language.config)
        self.family, self.distribution, self.device = family, distribution, compute_device()
        self.language = language.to(self.device)  # Megatron makes its routers on the host
        self.settings = settings
        self.vision = _build_vision(family, dtype, settings.recompute) if language.pre_process else None
        sharing_ranks = parallel_state.get_tensor_and_context_parallel_group()
        self.image_features = self.vision and ImageFeatures(self.vision, family, sharing_ranks)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(settings.trains_weights(part_of(name)))
        shards = [*language_shards(self.language, family.names.stored_prefix)]
        shards += vision_shards(self.vision) if self.vision else ()
        self.weight_shards = ModelShards(family, shards)
        self.adapters = Adapters(family, settings.lora) if settings.lora else None
        attached = attach_adapters(self, shards, self.adapters) if self.adapters else []
        self.adapter_shards = ModelShards(family, attached)
        self.replayed_choices = torch.zeros(2, dtype=torch.long, device=self.device)  # see `Replay.counts`
        # What Megatron's schedule and gradient reduction ask of a model.
        self.model_type, self.pre_process = language.model_type, language.pre_process
        self.share_embeddings_and_output_weights = language.share_embeddings_and_output_weights
        self.shared_embedding_or_output_weight = language.shared_embedding_or_output_weight
        self.set_input_tensor = language.set_input_tensor

    def plan_images(self, rows: Sequence[Row]) -> Sequence[Encode | None]:
        """How each of these rows gets its image features, if they run in this order. None: by itself."""
        tower, settings = self.family.tower, self.settings
        if not (self.image_features and tower and _batches_images(self.device)) or "tower" in settings.frozen:
            return [None] * len(rows)
        most_tokens = tower.batch_tokens(settings.row_tokens)
        return plan_windows(
            [row.media for row in rows], self.image_features, most_tokens, settings.share_prompts
        )

    def forward(
        self, row: Row, encode: Encode | None = None, predict_grad: PredictGrad | None = None
    ) -> Tensor:
        """Hidden states for the next pipeline stage; on the last, a logprob for each of the row's targets."""
        groups = self.language.pg_collection
        own = cp_slice(len(row.token_ids), groups.cp.rank(), groups.cp.size())
        described, encode = self._describe(row, own), encode or self.image_features
        embedded = self._embed(row, own, encode, described) if self.language.pre_process else None
        hidden = self.language.decoder(embedded, attention_mask=None, packed_seq_params=described)
        return self._score(hidden, row, own, predict_grad) if self.language.post_process else hidden

    def _embed(self, row: Row, own: slice, encode: Encode | None, described: RowParams) -> Tensor:
        groups = self.language.pg_collection
        embedded = self.language.embedding(self._moved(row.token_ids[None, own]), position_ids=None)
        if row.media:
            assert encode
            # The embedding has already been cut again, among the tensor-parallel ranks.
            start = own.start + groups.tp.rank() * len(embedded)
            chosen, places = places_within(row.image_indices, slice(start, start + len(embedded)))
            places, features = self._moved(places), encode(row.media)[chosen, None]
            if self.family.language.deepstack_blocks:
                described.deepstack = Deepstack(places)
                features = described.deepstack.take(features, embedded.shape[-1])
            embedded = embedded.index_copy(0, places, features)
        # Recomputed layers and later stages get gradients only if their input asks for one.
        return embedded if embedded.requires_grad else embedded.requires_grad_(torch.is_grad_enabled())

    def _describe(self, row: Row, own: slice) -> RowParams:
        length = len(row.token_ids)
        bounds = torch.tensor([0, length], dtype=torch.int32)
        return RowParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            max_seqlen_q=length,
            max_seqlen_kv=length,
            total_tokens=length,
            segments=row.segments,
            rope=Rope(self._moved(row.positions[own])),
            replay=self._replay(row, own),
        )

    def _replay(self, row: Row, own: slice) -> Replay | None:
        if row.routed_experts is None:
            return None
        tp = self.language.pg_collection.tp  # a router sees only this rank's part of the sequence
        return Replay(self._moved(row.routed_experts[own].chunk(tp.size())[tp.rank()]), self.replayed_choices)

    def _score(self, hidden: Tensor, row: Row, own: slice, predict_grad: PredictGrad | None) -> Tensor:
        groups, targets = self.language.pg_collection, row.targets
        if groups.tp.size() > 1:
            hidden = gather_from_sequence_parallel_region(hidden, group=groups.tp)
        chosen, places = places_within(targets.indices, own)
        tied = self.share_embeddings_and_output_weights
        predict_own = predict_grad and partial(_shifted, predict_grad, chosen.start)
        ours = partial(token_logprobs, group=groups.tp, predict_grad=predict_own)
        logprobs = (liger_token_logprobs if self.settings.liger.cross_entropy else ours)(
            hidden.squeeze(1).index_select(0, self._moved(places)),
            self.shared_embedding_or_output_weight() if tied else self.language.output_layer.weight,
            self._moved(targets.labels[chosen]),
            temperature=self.distribution.temperature,
            banned=self.distribution.banned,
        )
        return gather_cp_slices(logprobs, chosen, len(targets.labels), groups.cp)

    def _moved(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)


def _batches_images(device: torch.device) -> bool:
    """Whether several rows' images go through the tower together. On a CPU, that would only add a pass."""
    return device.type == "cuda"


def _shifted(predict_grad: PredictGrad, offset: int, tokens: slice, logprobs: Tensor) -> Tensor:
    return predict_grad(slice(offset + tokens.start, offset + tokens.stop), logprobs)


def part_of(name: str) -> Part:
    """The freezable part that a parameter of a Policy belongs to."""
    if name.startswith("vision."):
        return vision_part(name.removeprefix("vision."))
    return "router" if ".router." in name else "language_model"


def _build_vision(family: Family, dtype: torch.dtype, recompute: bool) -> VisionEncoder | None:
    with compute_device(), no_init_weights():
        vision = family.build_vision()
    if vision is None:
        return None
    vision.to(compute_device(), dtype).eval()  # no dropout: the sampler has none
    for parameter in vision.parameters():
        # Tensor-parallel ranks encode different images, so their copies would otherwise drift apart.
        vars(parameter)["sum_gradients_across_tp_domain"] = True
    for module in vision.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = AccumulatingLinear
    if recompute:
        _recompute_layers(vision.tower)
    return vision


def _recompute_layers(tower: Any) -> None:
    tower._set_gradient_checkpointing(gradient_checkpointing_func=partial(checkpoint, use_reentrant=False))
    for module in tower.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True  # it checkpoints only then; its children stay in evaluation mode
