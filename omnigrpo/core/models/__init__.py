"""Model families, and the Megatron model that they share."""
