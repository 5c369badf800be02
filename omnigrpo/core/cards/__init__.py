"""Verification cards: which workflows have really run for each model, on what, and with which figures."""
