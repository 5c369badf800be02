"""Qwen3-MoE: Qwen3 with gated experts under a softmax router, and no shared expert."""
