"""Sampling from a Megatron model's own shards: the trainer's, or those of a model that it refits."""
