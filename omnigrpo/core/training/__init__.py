"""Trains a policy on megatron-core: the loop, the trainer, its objectives, saves and guards."""
