"""Where Megatron-Bridge keeps Omni's towers. Its language model is stored as ours is."""

import re
from dataclasses import replace
from typing import Any

from omnigrpo.core.hub.tensors import HubTensor, interleaved_regions, whole_region, whole_tensor

_PATCHES = "vision_model.radio_model.model.patch_generator."
_BLOCK = re.compile(r"vision_model\.radio_model\.model\.blocks\.(\d+)\.(.+)")
_PREFIXES = {
    f"{_PATCHES}embedder.": "vision_model.embedder.",
    f"{_PATCHES}video_embedder.": "vision_model.video_embedder.",
    f"{_PATCHES}pos_embed": "vision_model.position_embeddings",
    f"{_PATCHES}cls_token.token": "vision_model.class_token",
    "mlp1.0.weight": "vision_projection.encoder.linear_fc1.layer_norm_weight",
    "mlp1.1.": "vision_projection.encoder.linear_fc1.",
    "mlp1.3.": "vision_projection.encoder.linear_fc2.",
    "sound_encoder.encoder.": "sound_model.encoder.",
    "sound_projection.norm.weight": "sound_projection.encoder.linear_fc1.layer_norm_weight",
    "sound_projection.linear1.": "sound_projection.encoder.linear_fc1.",
    "sound_projection.linear2.": "sound_projection.encoder.linear_fc2.",
    # Within a tower block:
    "attn.qkv.": "self_attention.linear_qkv.",
    "attn.proj.": "self_attention.linear_proj.",
    "norm1.": "self_attention.linear_qkv.layer_norm_",
    "norm2.": "mlp.linear_fc1.layer_norm_",
    "mlp.fc1.": "mlp.linear_fc1.",
    "mlp.fc2.": "mlp.linear_fc2.",
}


def bridge_layout(tensors: list[HubTensor], config: Any, stored_keys: set[str]) -> list[HubTensor]:
    radio = config.vision_config
    if "vision_model.video_embedder.weight" in stored_keys:
        shape = (radio.hidden_size, radio.video_patch_dim)
        tensors = [*tensors, whole_tensor(f"{_PATCHES}video_embedder.weight", shape, "unused")]
    stacked = not any(key.startswith("vision_model.decoder.layers.0.") for key in stored_keys)
    return [_relocate(tensor, radio, stacked) for tensor in tensors]


def _relocate(tensor: HubTensor, radio: Any, stacked: bool) -> HubTensor:
    if tensor.name.startswith("language_model."):
        return tensor
    if not (block := _BLOCK.fullmatch(tensor.name)):
        return replace(tensor, regions=(whole_region(_rename(tensor.name), tensor.shape),))
    layer, name = int(block[1]), block[2]
    key = f"vision_model.decoder.layers.{'' if stacked else f'{layer}.'}{_rename(name)}"
    regions = [whole_region(key, tensor.shape)]
    if name.startswith("attn.qkv."):
        fused = interleaved_regions(key, [radio.hidden_size] * 3, radio.num_attention_heads, tensor.shape[1:])
        regions = [region for projection in fused for region in projection]
    if stacked:
        regions = [region.stacked(layer, radio.num_hidden_layers) for region in regions]
    return replace(tensor, regions=tuple(regions))


def _rename(name: str) -> str:
    prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
    return _PREFIXES[prefix] + name.removeprefix(prefix)
