"""Every family's language model, as megatron-core's HybridModel on our kernels."""
