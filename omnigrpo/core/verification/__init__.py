"""Verifies a model's workflows by real runs, and keeps the results in records and verification cards."""
