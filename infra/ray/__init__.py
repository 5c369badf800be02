"""Starts Ray, and places actors on its nodes."""
