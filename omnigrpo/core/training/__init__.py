"""GRPO on megatron-core."""
