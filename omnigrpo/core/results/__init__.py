"""Immutable folders, each described by the manifest that was written last."""
