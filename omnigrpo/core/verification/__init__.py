"""Verification cards: what has really run for a model, on which hardware and with which figures."""
