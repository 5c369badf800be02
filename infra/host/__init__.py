"""Helpers for this machine and process: folders, variables, secrets, signals, GPUs and the terminal."""
