"""Runs jobs on Kubernetes, with KubeRay."""
