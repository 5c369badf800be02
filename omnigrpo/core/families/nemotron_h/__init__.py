"""Nemotron-H: a text-only hybrid of Mamba2, attention and experts."""
