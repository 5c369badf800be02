"""The floating-point operations that an update needs. A multiply-add counts two.

Only needed work counts: each prompt and its images once per group, and no padding or recomputation.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from omnigrpo.core.groups import Prompt
from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, MOE, LanguageShape

# Per element of Mamba's state, as Megatron counts it. What a kernel really does depends on its chunks.
SCAN_FLOPS = 7


@dataclass(frozen=True)
class TowerShape:
    """A vision transformer and the projector after it."""

    layers: int
    width: int
    mlp_width: int
    patch_inputs: int  # channels times pixels
    patches_per_token: int
    projector: tuple[int, ...]  # the output width of each linear layer
    prefix_tokens: int = 0
    tile_patches: int | None = None  # attention stays within a tile; None: within an image


def tower_flops(tower: TowerShape, image_tokens: int) -> int:
    """One image, forward."""
    patches = image_tokens * tower.patches_per_token
    tile = tower.tile_patches or patches
    tokens = tile + tower.prefix_tokens
    layer = tokens * tower.width * (8 * tower.width + 4 * tower.mlp_width + 4 * tokens)
    return patches // tile * tower.layers * layer + 2 * patches * tower.patch_inputs * tower.width


def projector_flops(tower: TowerShape, image_tokens: int) -> int:
    inputs = (tower.width * tower.patches_per_token, *tower.projector[:-1])
    return 2 * image_tokens * sum(a * b for a, b in zip(inputs, tower.projector, strict=True))


def layer_flops(shape: LanguageShape, layer: str) -> int:
    """One token through one layer, forward, without attention's scores."""
    hidden, mamba, moe = shape.hidden, shape.mamba, shape.moe
    if layer == MAMBA and mamba:
        inner = mamba.heads * mamba.head_dim
        return 2 * hidden * (sum(mamba.sections.values()) + inner) + SCAN_FLOPS * inner * mamba.state_dim
    if layer == MOE and moe:
        return 4 * hidden * (moe.top_k * moe.width + moe.shared_width) + 2 * hidden * moe.experts
    if layer == MLP:
        return (6 if shape.gated_mlp else 4) * hidden * shape.mlp_width
    return 4 * hidden * (shape.heads + shape.kv_heads) * shape.head_dim


def language_flops(shape: LanguageShape, prompt_tokens: int, completion_tokens: Sequence[int]) -> int:
    """One group, forward. The prompt's last token starts each branch, and only branches need logits."""
    shared, branches = prompt_tokens - 1, sum(completion_tokens)
    causal_pairs = sum(length * (length + 1) // 2 for length in (shared, *completion_tokens))
    scores = 4 * shape.heads * shape.head_dim * (causal_pairs + shared * branches)
    layers = (shared + branches) * sum(layer_flops(shape, layer) for layer in shape.pattern)
    return layers + shape.pattern.count(ATTENTION) * scores + 2 * shape.hidden * shape.vocab * branches


def group_flops(
    language: LanguageShape,
    tower: TowerShape | None,
    prompt: Prompt,
    completion_tokens: Sequence[int],
    frozen: Collection[str] = (),
) -> int:
    """Forward and backward. A frozen part has no weight gradients, and a frozen tower's output is cached."""
    passes = 2 if "language_model" in frozen else 3
    total = passes * language_flops(language, len(prompt.token_ids), completion_tokens)
    trains_tower, trains_projector = "tower" not in frozen, "projector" not in frozen
    for image in prompt.media:
        assert tower
        total += 3 * trains_tower * tower_flops(tower, image.token_count)
        total += (1 + trains_tower + trains_projector) * projector_flops(tower, image.token_count)
    return total
