"""Counts the floating-point operations that an update needs.

Only needed work counts: each prompt and its images once per group, and no padding or recomputation.
"""

from collections.abc import Collection, Sequence

from omnigrpo.core.groups import Prompt
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.tower import TowerSpec


def language_flops(language: LanguageSpec, prompt_tokens: int, completion_tokens: Sequence[int]) -> int:
    """Count a group's forward pass. The prompt's last token starts each branch; only branches need logits."""
    shared, branches = prompt_tokens - 1, sum(completion_tokens)
    layers = 0
    for layer, count in language.kind_counts.items():
        own = (layer.pairs(shared + length) - layer.pairs(shared) for length in completion_tokens)
        layers += count * (
            (shared + branches) * layer.flops + (layer.pairs(shared) + sum(own)) * layer.pair_flops
        )
    return layers + 2 * language.hidden * language.vocab * branches


def group_flops(
    language: LanguageSpec,
    tower: TowerSpec | None,
    prompt: Prompt,
    completion_tokens: Sequence[int],
    frozen: Collection[str] = (),
    lora: bool = False,
) -> int:
    """Count both passes. A frozen part has no weight gradients, and a frozen tower's output is cached.

    With `lora` no weight has a gradient. The adapters' own small products are left out.
    """
    passes = 2 if lora or "language_model" in frozen else 3
    total = passes * language_flops(language, len(prompt.token_ids), completion_tokens)
    trains_tower, trains_projector = "tower" not in frozen, "projector" not in frozen
    for image in prompt.media:
        assert tower
        total += (3 - lora) * trains_tower * tower.flops(image.token_count)
        passes = 1 + trains_tower + (trains_projector and not lora)
        total += passes * 2 * image.token_count * tower.projector_parameters
    return total
