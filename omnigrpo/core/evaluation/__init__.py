"""Scoring a model on held-out rows, and comparing two models."""
