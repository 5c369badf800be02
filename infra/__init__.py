"""Adapters to Ray, MLflow, object stores and local services."""
