"""The engines that sample: vLLM, and our own on Megatron's shards."""
