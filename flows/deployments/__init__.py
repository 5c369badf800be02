"""Prefect deployments: the run forms that the UI offers, and the scheduled runs."""
