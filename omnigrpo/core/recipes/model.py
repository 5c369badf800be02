"""The `model` section: the starting checkpoint, and how prompts are encoded for it."""

from typing import Literal, Self

from pydantic import model_validator

from omnigrpo.core.recipes.section import Section, convergence, execution


class ModelSettings(Section):
    source: str = convergence(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "A hub id, a Hugging Face folder, a Megatron folder, a published model, or `random:tiny-omni`.",
        min_length=1,
    )
    revision: str | None = convergence(None, "The hub branch, tag or commit. Unset means the latest main.")
    hf_config: str | None = convergence(
        None, "For a Megatron-Bridge source: the hub id or folder that holds its config and tokenizer."
    )
    context: int = convergence(8192, "The maximum tokens in a prompt and its completion together.", ge=2)
    split_images: bool = convergence(
        False, "SmolVLM only: cut each image into tiles, for finer detail at up to 17 times the cost."
    )
    min_pixels: int | None = convergence(
        None, "Qwen only: enlarge an image that has fewer pixels. Unset is the model's own limit.", ge=1
    )
    max_pixels: int | None = convergence(
        None, "Qwen only: shrink an image that has more pixels. Unset is the model's own limit.", ge=1
    )
    thinking: bool | None = convergence(
        None, "Turn thinking on or off, in a chat template that has `enable_thinking`. Unset is its default."
    )
    reasoning_effort: Literal["low", "medium", "high"] | None = convergence(
        None, "How long to think, in a chat template that has `reasoning_effort`. Unset is its default."
    )
    check_parity: bool = execution(True, "After converting, compare logprobs with transformers.")

    @model_validator(mode="after")
    def _limits_are_in_order(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) must not exceed max_pixels ({self.max_pixels})")
        return self
