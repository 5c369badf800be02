"""Starts Prefect, MLflow and Ray on this machine if none is configured, and stops them after use."""
