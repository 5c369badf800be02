"""transformers' RADIO tower and Omni's projector."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import AttentionInterface, RadioModel
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import (
    NemotronH_Omni_Reasoning_V3MultiModalProjector,
)

from omnigrpo.core.families.omni.images import MERGE
from omnigrpo.core.families.vision import Pixels, VisionEncoder
from omnigrpo.core.kernels.segments import Segments, to_device
from omnigrpo.core.layers.attention.kernels import image_attention

_RADIO = "vision_model.radio_model.model."
_PACKED_ATTENTION = "omnigrpo_packed"


def _packed_attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, images: Segments, **_: Any
) -> tuple[Tensor, None]:
    """All images in one call. transformers' own takes a call per image and a wait per layer."""
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    return image_attention(q, k, v, images), None


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)


class RadioEncoder(VisionEncoder):
    tower: RadioModel
    hub_renames = (
        (r"^tower\.embeddings\.patch_projection", f"{_RADIO}patch_generator.embedder"),
        (r"^tower\.embeddings\.position_embedding", f"{_RADIO}patch_generator.pos_embed"),
        (r"^tower\.embeddings\.cls_register_token", f"{_RADIO}patch_generator.cls_token.token"),
        (r"^tower\.encoder\.layer", f"{_RADIO}blocks"),
        (r"attention\.[qkv]_proj", "attn.qkv"),
        (r"attention\.o_proj", "attn.proj"),
        (r"^projector\.layer_norm", "mlp1.0"),
        (r"^projector\.linear_1", "mlp1.1"),
        (r"^projector\.linear_2", "mlp1.3"),
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._patch_size = config.vision_config.patch_size
        tower = RadioModel._from_config(config.vision_config, attn_implementation=_PACKED_ATTENTION)
        tower.make_preprocessor_external()
        tower.embeddings.video_patch_projection = None
        for layer in tower.encoder.layer:
            # The released tower has no LayerScale and vLLM would not load one, so it must not be learnt.
            layer.layer_scale1 = layer.layer_scale2 = nn.Identity()
        self.tower = tower
        self.projector = NemotronH_Omni_Reasoning_V3MultiModalProjector(
            config.vision_hidden_size * MERGE**2, config.projector_hidden_size, config.text_config.hidden_size
        )

    def run_tower(self, images: Sequence[Pixels]) -> list[Tensor]:
        patches, grids = zip(*(self._patches_and_grids(image) for image in images), strict=True)
        weight = next(self.tower.parameters())
        all_grids, prefix = torch.cat(grids), self.tower.config.num_summary_tokens
        lengths = (all_grids.prod(-1) + prefix).tolist()
        # The tower's own forward would read the grids back from the device.
        pixels = torch.cat([to_device(own, weight.device) for own in patches]).to(weight.dtype)
        hidden = self.tower.embeddings(pixels, all_grids)
        packed = Segments.of_roots(lengths)
        features = self.tower.encoder(hidden, images=packed).last_hidden_state.squeeze(0)
        merged = [
            rearrange(own[prefix:], "(h a w b) c -> (h w) (a b c)", a=MERGE, b=MERGE, w=columns // MERGE)
            for own, (_, columns) in zip(features.split(lengths), all_grids.tolist(), strict=True)
        ]
        return list(torch.cat(merged).split([len(own) // MERGE**2 for own in patches]))

    def project(self, tower_outputs: Sequence[Tensor]) -> Tensor:
        return self.projector(torch.cat(list(tower_outputs)))

    def _patches_and_grids(self, image: Pixels) -> tuple[Tensor, Tensor]:
        """Flat patches, from the processor's form or the older one: whole tiles, perhaps padded."""
        if "image_grid_hw" in image:
            return image["pixel_values"], image["image_grid_hw"]
        tiles, side = image["pixel_values"], self._patch_size
        sizes = image.get("imgs_sizes", torch.tensor([tiles.shape[-2:]] * len(tiles)))
        patches = [
            rearrange(tile[:, :height, :width], "c (h p) (w q) -> (h w) (c p q)", p=side, q=side)
            for tile, (height, width) in zip(tiles, sizes.tolist(), strict=True)
        ]
        return torch.cat(patches), sizes // side
