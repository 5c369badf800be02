"""Adapts vLLM to the Engine protocol. Nothing outside this package imports vLLM."""
