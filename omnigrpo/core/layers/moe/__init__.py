"""A mixture of experts: its spec, its module and its kernels."""
