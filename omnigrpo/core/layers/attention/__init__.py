"""Attention: its spec, its module and its kernels."""
