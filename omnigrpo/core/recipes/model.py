"""The `model` section: the starting checkpoint, and how prompts are encoded for it."""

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
    check_parity: bool = execution(True, "After converting, compare logprobs with transformers.")
