"""The Triton twins of this layer's kernels."""
