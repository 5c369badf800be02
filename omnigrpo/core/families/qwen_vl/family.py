"""The config, positions and processor files of a Qwen vision-language model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Config, ImageProcessing, require_settings, text_config
from omnigrpo.core.families.llama import LlamaLike
from omnigrpo.core.families.processor_files import IMAGE_CONFIG, PROCESSOR_CONFIG, REMEDY, image_config
from omnigrpo.core.groups import Media, Positions
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import RopeSpec
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.rewards import Resizing

if TYPE_CHECKING:
    from omnigrpo.core.families.vision import VisionEncoder

MERGE = 2  # each MERGE x MERGE block of patches becomes one token
FRAMES = 2  # a still image is embedded as this many frames
_TOKENS = 4, 16384  # the fewest and the most that the released processors make of an image
_TOWER_SETTINGS = {"spatial_merge_size": MERGE, "temporal_patch_size": FRAMES, "in_channels": 3}

_SPECIAL_TOKENS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<|video_pad|>", "<|vision_pad|>", "<think>", "</think>"),
)
TINY_VISION_IDS = {
    "image_token_id": 3,
    "vision_start_token_id": 4,
    "vision_end_token_id": 5,
    "video_token_id": 6,
}
TINY_TOWER = _TOWER_SETTINGS | {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
LARGE_TOWER |= {"patch_size": 16, "num_position_embeddings": 2304}
SMALL_TOWER = LARGE_TOWER | {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
    "{{ '<think>\\n' if enable_thinking else '' }}{% endif %}"
)


class QwenVl(LlamaLike):
    special_tokens, chat_template = _SPECIAL_TOKENS, _CHAT_TEMPLATE
    takes_pixel_limits, box_scale = True, "0-1000"
    tower_class: ClassVar[str]  # in transformers
    vision_prefix: ClassVar[str] = "model.visual."
    processor_class: ClassVar[str] = "Qwen3VLProcessor"
    video_processor_class: ClassVar[str] = "Qwen3VLVideoProcessor"
    default_rope: ClassVar[Mapping[str, Any]]  # what transformers' model takes for keys that are left out
    interleaves_positions: ClassVar[bool] = True

    @property
    def has_tied_head(self) -> bool:
        return bool(self.source_config.get("tie_word_embeddings"))

    @property
    def image_token_id(self) -> int:
        return self.source_config.get("image_token_id") or self.config.image_token_id

    def rope(self) -> RopeSpec:
        given = {**self.default_rope, **self.rope_settings()}
        given = {key: "default" if value == "mrope" else value for key, value in given.items()}
        interleaved = self.interleaves_positions
        require_settings(given, {"rope_type": "default", "type": "default", "mrope_interleaved": interleaved})
        share, sections = given.get("partial_rotary_factor", 1), tuple(given["mrope_section"])
        if 2 * sum(sections) != (width := int(share * self.setting("head_dim"))):
            raise ValueError(f"mrope_section {list(sections)} does not cover the {width} rotary channels")
        return RopeSpec(self.rope_theta(given), share, sections, interleaved)

    def vision_setting(self, key: str) -> Any:
        given = self.source_config.get("vision_config") or {}
        return given[key] if key in given else getattr(self.config.vision_config, key)

    def tower_with(self, **own: Any) -> TowerSpec:
        require_settings(self.source_config.get("vision_config") or {}, _TOWER_SETTINGS)
        width, out = self.vision_setting("hidden_size"), self.vision_setting("out_hidden_size")
        return TowerSpec(
            layers=self.vision_setting("depth"),
            width=width,
            heads=self.vision_setting("num_heads"),
            mlp_width=self.vision_setting("intermediate_size"),
            patch_size=self.vision_setting("patch_size"),
            patches_per_token=MERGE**2,
            least_tokens=_TOKENS[0],
            most_tokens=_TOKENS[1],
            projector=(MERGE**2 * width, out),
            frames=FRAMES,
            **own,
        )

    @cached_property
    def tower(self) -> TowerSpec:
        positions = self.vision_setting("num_position_embeddings")
        return self.tower_with(positions=positions, projectors=1 + self.deepstack_blocks)

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        config, tower = super().shrunken_config(language, keep_widths, engine_tp), self.tower
        sizes = (
            (tower.heads, tower.width, tower.mlp_width)
            if keep_widths
            else [engine_tp * it for it in (2, 64, 96)]
        )
        config["vision_config"] |= zip(("num_heads", "hidden_size", "intermediate_size"), sizes, strict=True)
        config["vision_config"]["out_hidden_size"] = language.hidden
        text = text_config(config)
        for rope in (it.rope for it in language.kinds if isinstance(it, AttentionSpec) and it.rope):
            own = text.get("rope_scaling") or text["rope_parameters"]
            own |= {"mrope_section": list(rope.sections), "rope_theta": rope.theta}
            own |= {"partial_rotary_factor": rope.share} if rope.share < 1 else {}
        return config

    def positions(self, token_ids: Sequence[int], media: Sequence[Media]) -> Positions:
        """An image's cell (r, c) is at (p, p + r, p + c), and text resumes beyond its longer side."""
        if not media:
            return super().positions(token_ids, media)
        found: list[tuple[int, int, int]] = []
        images, at = iter(media), 0
        while len(found) < len(token_ids):
            rows = columns = 1
            if token_ids[len(found)] == self.image_token_id:
                _, rows, columns = (next(images).pixels["image_grid_thw"][0] // MERGE).tolist()
            found += [(at, at + row, at + column) for row in range(rows) for column in range(columns)]
            at += max(rows, columns)
        return tuple(found)

    def build_vision(self) -> VisionEncoder:
        from omnigrpo.core.families.qwen_vl.vision import QwenEncoder

        tower_class = resolve_name(f"transformers.models.{self.model_types[0]}:{self.tower_class}")
        return QwenEncoder(tower_class, self.config.vision_config, self.vision_prefix)

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing:
        from omnigrpo.core.families.qwen_vl.images import GridImages

        return GridImages(folder, self.image_token_id, self.resizing(folder, settings))

    def resizing(self, folder: Path, settings: ModelSettings) -> Resizing:
        """Return how images are resized: by the recipe's limits, or else by the processor's."""
        stored = image_config(folder) or {}
        size = stored.get("size") or {}
        least = settings.min_pixels or stored.get("min_pixels") or size.get("shortest_edge") or 56**2
        most = settings.max_pixels or stored.get("max_pixels") or size.get("longest_edge") or 1280 * 28**2
        if settings.max_pixels and not settings.min_pixels:
            least = min(least, most)
        return Resizing(multiple=MERGE * self.tower.patch_size, min_pixels=least, max_pixels=max(least, most))

    def processor_files(self) -> dict[str, Config]:
        side = self.tower.patch_size
        least, most = (tokens * (MERGE * side) ** 2 for tokens in _TOKENS)
        shared = {"patch_size": side, "merge_size": MERGE, "temporal_patch_size": FRAMES}
        shared |= {"size": {"shortest_edge": least, "longest_edge": most}}  # type: ignore[dict-item]
        return {
            PROCESSOR_CONFIG: {
                "processor_class": self.processor_class,
                "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **shared},
                "video_processor": {"video_processor_type": self.video_processor_class, **shared},
            }
        }

    def check_processor_files(self, folder: Path) -> None:
        if (stored := image_config(folder)) is None:
            raise UserError(f"{folder} lacks {IMAGE_CONFIG}. {REMEDY}")
        if (stated := stored.get("patch_size", 14)) != (side := self.tower.patch_size):
            raise UserError(
                f"The image processor in {folder} cuts patches of {stated} pixels, not {side}. {REMEDY}"
            )

    def engine_options(self, folder: Path, settings: ModelSettings) -> dict[str, Any]:
        resizing = self.resizing(folder, settings)
        size = {"shortest_edge": resizing.min_pixels, "longest_edge": resizing.max_pixels}
        return super().engine_options(folder, settings) | {
            "mm_processor_kwargs": {"size": size},
            # It would keep the pixels' mean and deviation in buffers, which a start without weights fills
            # with random numbers and no refit brings back.
            "mm_device_do_normalize": False,
        }
