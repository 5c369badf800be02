"""The native products, and the Triton kernels that quantise for them."""
