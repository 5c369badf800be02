"""Grades responses against their expected answers."""
