"""Latent attention's Triton kernels."""
