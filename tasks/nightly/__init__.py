"""Limits scheduled runs to a GPU budget, and to one run at a time."""
