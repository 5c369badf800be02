"""Runs jobs on Docker or Podman."""
