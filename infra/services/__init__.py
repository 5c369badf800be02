"""Servers that start on this machine when none is configured, and stop with their last user."""
