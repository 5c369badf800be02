"""Samples and grades groups: the engines, the rollout buffer and the weight sync."""
