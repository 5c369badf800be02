"""Tracks runs in MLflow, and keeps published models and their champion in its registry."""
