"""Hugging Face folders, Megatron checkpoints and the way between them."""
