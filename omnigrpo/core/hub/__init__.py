"""Hugging Face repositories and folders, and how their tensors map to Megatron's."""
