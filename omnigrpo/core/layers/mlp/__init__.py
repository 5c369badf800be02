"""A dense MLP: its spec and its module."""
