"""One rank's part of a policy, as megatron-core's HybridModel on our layers."""
