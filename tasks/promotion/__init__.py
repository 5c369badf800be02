"""Decides on a new champion, and monitors the present one."""
