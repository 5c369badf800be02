"""Runs each job on Kubernetes, as a RayJob of KubeRay's operator."""
