"""The delta net's Triton kernels."""
