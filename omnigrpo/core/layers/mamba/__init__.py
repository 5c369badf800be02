"""Mamba2: its spec, its module and its kernels."""
