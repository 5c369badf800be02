"""transformers' SigLIP tower and pixel-shuffle connector."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from omnigrpo.core.families.vision import Pixels, VisionEncoder
from omnigrpo.core.layers.attention.kernels import tile_attention

_ATTENTION = "omnigrpo_tiles"


def _attend(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Tiles are whole, so there is nothing to mask."""
    return tile_attention(q, k, v, scaling).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)


class SiglipEncoder(VisionEncoder):
    hub_renames = ((r"^tower\.", "model.vision_model."), (r"^projector\.", "model.connector."))

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.tower = Idefics3VisionTransformer._from_config(
            deepcopy(config.vision_config), attn_implementation=_ATTENTION
        )
        self.projector = Idefics3Connector(config)

    def run_tower(self, images: Sequence[Pixels]) -> list[Tensor]:
        tiles = [image["pixel_values"] for image in images]
        hidden = self.tower(torch.cat(tiles).to(next(self.tower.parameters()))).last_hidden_state
        return list(hidden.split([len(own) for own in tiles]))

    def project(self, tower_outputs: Sequence[Tensor]) -> Tensor:
        return self.projector(torch.cat(list(tower_outputs))).flatten(0, 1)
