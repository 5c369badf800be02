"""A model's sizes, read straight from its config.json, because a family takes seconds to import."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import family_of
from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, MOE, LanguageShape, MambaShape, MoeShape

type Config = Mapping[str, Any]

_LAYER_SYMBOLS = {
    **dict.fromkeys(("mamba", "linear_attention"), MAMBA),
    **dict.fromkeys(("attention", "full_attention"), ATTENTION),
    "mlp": MLP,
    "moe": MOE,
}
_MAMBA_KEYS = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
_MOE_KEYS = (
    *("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "routed_scaling_factor"),
)
# The released Omni names its tower and gives none of these.
_RADIO_DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 1280,
    "num_attention_heads": 16,
    "mlp_ratio": 4,
    "patch_size": 16,
    "max_img_size": 2048,
    "num_cls_tokens": 3,
    "num_registers": 7,
}
_SPLIT_TILES = 17  # SmolVLM's four by four, and an overview


@dataclass(frozen=True)
class Vision:
    tower: TowerShape
    positions: int  # rows of the position table
    least_tokens: int  # of one image
    most_tokens: int
    heads: int = 16  # of the tower

    def tokens_of(self, side: int, split: bool) -> int:
        """About what a square image becomes."""
        if self.tower.tile_patches:
            return self.most_tokens if split else self.least_tokens
        patches = side**2 * 3 // self.tower.patch_inputs
        return min(max(patches // self.tower.patches_per_token, self.least_tokens), self.most_tokens)


@dataclass(frozen=True)
class Dimensions:
    family: str
    language: LanguageShape
    longest_context: int
    vision: Vision | None = None
    carried: int = 0  # parameters that are only stored, such as a sound tower's


def read_dimensions(config: Config) -> Dimensions:
    reader = {"idefics3": _smolvlm, "nemotron_h": _nemotron_h}.get(config["model_type"], _omni)
    try:
        try:
            dimensions = reader(config)
        except KeyError:  # it leaves a size to transformers' default
            dimensions = reader(family_of(config).config.to_dict())
        _require_sizes(dimensions)
    except UserError:
        raise
    except Exception as error:  # transformers has errors of its own for a wrong value
        raise UserError(
            f"The model's config.json does not give its sizes ({type(error).__name__}: {error}). "
            "Use the config that came with the weights."
        ) from None
    return dimensions


def _require_sizes(dimensions: Dimensions) -> None:
    shape, tower = dimensions.language, dimensions.vision and dimensions.vision.tower
    sizes = [dimensions.longest_context, len(shape.pattern), shape.hidden, shape.vocab, shape.mlp_width]
    sizes += [
        shape.heads,
        shape.kv_heads,
        shape.head_dim,
        *(vars(shape.mamba).values() if shape.mamba else ()),
    ]
    sizes += (
        [shape.moe.experts, shape.moe.top_k, shape.moe.width, shape.moe.shared_width] if shape.moe else []
    )
    sizes += [tower.layers, tower.width, tower.mlp_width, *tower.projector] if tower else []
    if wrong := [size for size in sizes if type(size) is not int or size < 1]:
        raise ValueError(f"{wrong[0]!r} is no size")
    if unknown := set(shape.pattern) - set(_LAYER_SYMBOLS.values()):
        raise ValueError(f"{min(unknown)!r} is no kind of layer")


def _nemotron_h(text: Config) -> Dimensions:
    kinds = text.get("layers_block_type")
    pattern = "".join(_LAYER_SYMBOLS[kind] for kind in kinds) if kinds else text["hybrid_override_pattern"]
    language = LanguageShape(
        pattern=pattern,
        **_shared_sizes(text),
        gated_mlp=False,
        norm_eps=text.get("layer_norm_epsilon", 1e-5),
        tied_head=text.get("tie_word_embeddings", False),
        mamba=MambaShape(*(text[key] for key in _MAMBA_KEYS)) if MAMBA in pattern else None,
        moe=MoeShape(*(text[key] for key in _MOE_KEYS)) if MOE in pattern else None,
        mtp_layers=text.get("num_nextn_predict_layers", 0),
    )
    return Dimensions("Nemotron-H", language, text["max_position_embeddings"])


def _omni(config: Config) -> Dimensions:
    text = _nemotron_h(config.get("llm_config") or config["text_config"])
    if config["model_type"] == "NemotronH_Nano_VL_V2" and not text.language.moe:
        raise UserError("This is the older, dense Nano VL, which is not supported. Use Nemotron 3 Nano Omni.")
    radio: Config = _RADIO_DEFAULTS | (config.get("vision_config") or {})
    limits = {"min_num_patches": 1024, "max_num_patches": 13312} | radio.get("args", {})
    tower = TowerShape(
        layers=radio["num_hidden_layers"],
        width=radio["hidden_size"],
        mlp_width=int(radio["hidden_size"] * radio["mlp_ratio"]),
        patch_inputs=3 * radio["patch_size"] ** 2,
        patches_per_token=4,
        projector=(config["projector_hidden_size"], text.language.hidden),
        prefix_tokens=radio["num_cls_tokens"] + radio["num_registers"],
    )
    positions = (radio["max_img_size"] // radio["patch_size"]) ** 2
    least, most = limits["min_num_patches"] // 4, limits["max_num_patches"] // 4
    vision = Vision(tower, positions, least, most, radio["num_attention_heads"])
    sound = config.get("sound_config") or config.get("audio_config")
    return replace(text, family="Nemotron Omni", vision=vision, carried=_conformer(sound) if sound else 0)


def _conformer(sound: Config) -> int:
    """Two MLPs, five attention matrices and three of convolution a layer; the small rest is left out."""
    width = sound["hidden_size"]
    return sound["num_hidden_layers"] * width * (4 * sound["intermediate_size"] + 8 * width)


def _smolvlm(config: Config) -> Dimensions:
    text, siglip, merge = config["text_config"], config["vision_config"], config["scale_factor"] ** 2
    language = LanguageShape(
        pattern=(ATTENTION + MLP) * text["num_hidden_layers"],
        **_shared_sizes(text),
        gated_mlp=True,
        norm_eps=text["rms_norm_eps"],
        rope_theta=(text.get("rope_parameters") or text)["rope_theta"],
        tied_head=config["tie_word_embeddings"],
    )
    patches = (siglip["image_size"] // siglip["patch_size"]) ** 2
    tower = TowerShape(
        layers=siglip.get("num_hidden_layers", 12),
        width=siglip["hidden_size"],
        mlp_width=siglip.get("intermediate_size", 3072),
        patch_inputs=3 * siglip["patch_size"] ** 2,
        patches_per_token=merge,
        projector=(language.hidden,),
        tile_patches=patches,
    )
    heads = siglip.get("num_attention_heads", 12)
    vision = Vision(tower, patches, patches // merge, _SPLIT_TILES * patches // merge, heads)
    return Dimensions("SmolVLM", language, text["max_position_embeddings"], vision)


def _shared_sizes(text: Config) -> dict[str, Any]:
    return {
        "hidden": text["hidden_size"],
        "vocab": text["vocab_size"],
        "heads": text["num_attention_heads"],
        "kv_heads": text["num_key_value_heads"],
        "head_dim": text["head_dim"],
        "mlp_width": text["intermediate_size"],
    }
