"""Prefect deployments: what the UI offers, what is scheduled, and the commands that register both."""
