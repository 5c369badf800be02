"""Grading a response against its answer."""
