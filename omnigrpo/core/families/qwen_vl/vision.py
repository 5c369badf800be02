"""transformers' Qwen towers and mergers, run on a batch's images in one pass with no wait for the GPU."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import vision_utils

from omnigrpo.core.families.vision import Pixels, VisionEncoder
from omnigrpo.core.kernels.rope import rotated
from omnigrpo.core.kernels.segments import Segments, to_device
from omnigrpo.core.layers.attention.kernels import image_attention

_DEEPSTACK = "deepstack_merger_list"


class QwenEncoder(VisionEncoder):
    """An image's tower output is its last block's, and then that of each block that deepstack taps."""

    def __init__(self, tower_class: Any, config: Any, prefix: str) -> None:
        super().__init__()
        self.hub_renames = ((r"^(tower|projector)\.", prefix),)
        self._config, tower = config, tower_class._from_config(deepcopy(config))
        for block in tower.blocks:
            block.attn = _PackedAttention(block.attn)
        self._taps = getattr(tower, "deepstack_visual_indexes", ())
        mergers = ["merger", *[_DEEPSTACK] * hasattr(tower, _DEEPSTACK)]
        self.tower, self.projector = tower, nn.ModuleDict({name: getattr(tower, name) for name in mergers})
        for name in mergers:
            delattr(tower, name)

    def run_tower(self, images: Sequence[Pixels]) -> list[Tensor]:
        tower: Any = self.tower
        grids, embed = torch.cat([image["image_grid_thw"] for image in images]), tower.patch_embed.proj
        pixels = torch.cat([to_device(image["pixel_values"], embed.weight.device) for image in images])
        # The convolution's stride is its whole kernel, and as a product it is many times as fast.
        hidden = linear(pixels.to(embed.weight.dtype), embed.weight.flatten(1), embed.bias)
        lengths, angles = grids.prod(-1).tolist(), self._angles(grids, hidden.device)
        if hasattr(self._config, "window_size"):
            return list(self._in_windows(hidden, angles, grids).split(lengths))
        hidden, rotation, tapped = hidden + self._learnt_positions(grids), (angles.cos(), angles.sin()), []
        whole = Segments.of_roots(lengths)
        for index, block in enumerate(tower.blocks):
            hidden = block(hidden, whole, rotation)
            tapped += [hidden] * (index in self._taps)
        return list(torch.cat([hidden, *tapped], dim=1).split(lengths))

    def project(self, tower_outputs: Sequence[Tensor]) -> Tensor:
        projector: Any = self.projector
        mergers = [projector.merger, *getattr(projector, _DEEPSTACK, ())]
        levels = torch.cat(list(tower_outputs)).chunk(len(mergers), dim=1)
        return torch.cat(
            [merger(own.contiguous()) for merger, own in zip(mergers, levels, strict=True)], dim=1
        )

    def _angles(self, grids: Tensor, device: torch.device) -> Tensor:
        """Return [patches, 1, half a head]: the frequencies by a patch's row, and then by its column."""
        config = self._config
        half = config.hidden_size // config.num_heads // 2
        frequencies = 1.0 / config.rope_parameters["rope_theta"] ** (
            torch.arange(0, half, 2, device=device) / half
        )
        cells = to_device(vision_utils.get_vision_position_ids(grids, config.spatial_merge_size), device)
        return (cells[..., None] * frequencies).flatten(1)[:, None]

    def _learnt_positions(self, grids: Tensor) -> Tensor:
        tower: Any = self.tower
        table = tower.pos_embed.weight
        corners, shares = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        corners, shares = to_device(corners, table.device), to_device(shares, table.device)
        return (tower.pos_embed(corners) * shares[..., None]).sum(1).to(table.dtype)

    def _in_windows(self, hidden: Tensor, angles: Tensor, grids: Tensor) -> Tensor:
        """Run the blocks with each window's patches together. Only a few blocks see the whole image."""
        config, merge = self._config, self._config.spatial_merge_size
        cells, ends = vision_utils.get_vision_window_index(
            grids, merge, config.window_size, config.patch_size
        )
        order = (cells[:, None] * merge**2 + torch.arange(merge**2)).flatten()
        order, back = to_device(order, hidden.device), to_device(order.argsort(), hidden.device)
        windows, whole = Segments.of_roots(ends.diff().tolist()), Segments.of_roots(grids.prod(-1).tolist())
        hidden, rotation = hidden.index_select(0, order), (angles[order].cos(), angles[order].sin())
        for index, block in enumerate(self.tower.get_submodule("blocks").children()):
            hidden = block(hidden, whole if index in config.fullatt_block_indexes else windows, rotation)
        return hidden.index_select(0, back)


class _PackedAttention(nn.Module):
    """transformers' own takes a call for each image or window. Its block hands our segments on unread."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self._heads = attention.qkv, attention.proj, attention.num_heads

    def forward(
        self, hidden: Tensor, cu_seqlens: Segments, position_embeddings: tuple[Tensor, Tensor]
    ) -> Tensor:
        q, k, v = self.qkv(hidden).unflatten(1, (3, self._heads, -1)).unbind(1)
        q, k = (rotated(it, *position_embeddings) for it in (q, k))
        return self.proj(image_attention(q, k, v, cu_seqlens).flatten(1))
