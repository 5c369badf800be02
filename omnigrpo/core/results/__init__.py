"""Stores each stage's result as an immutable folder, with a manifest that is written last."""
