"""Runs each job in Docker or Podman containers, one for each Ray node."""
