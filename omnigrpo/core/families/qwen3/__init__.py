"""Qwen3: a text-only Llama with QK-norm."""
