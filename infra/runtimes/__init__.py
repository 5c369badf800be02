"""Runs a stage's job: locally, on an existing Ray cluster, in containers, on Slurm or on KubeRay."""
