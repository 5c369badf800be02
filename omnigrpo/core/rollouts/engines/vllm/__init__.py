"""The adapter to vLLM. Nothing outside this package imports it."""
