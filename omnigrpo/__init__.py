"""GRPO for vision-language models, from a checkpoint to a published model."""
