"""Scores a model on held-out rows, and compares two models."""
