"""transformers' SigLIP tower and pixel-shuffle connector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from omnigrpo.core.models.vision import Pixels, VisionEncoder


class SiglipEncoder(VisionEncoder):
    hub_renames = ((r"^tower\.", "model.vision_model."), (r"^projector\.", "model.connector."))

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.tower = Idefics3VisionTransformer._from_config(config.vision_config, attn_implementation="sdpa")
        self.projector = Idefics3Connector(config)

    def run_tower(self, images: Sequence[Pixels]) -> list[Tensor]:
        tiles = [image["pixel_values"] for image in images]
        hidden = self.tower(torch.cat(tiles).to(next(self.tower.parameters()))).last_hidden_state
        return list(hidden.split([len(own) for own in tiles]))

    def project(self, tower_outputs: Sequence[Tensor]) -> Tensor:
        return self.projector(torch.cat(list(tower_outputs))).flatten(0, 1)
