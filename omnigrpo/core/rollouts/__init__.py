"""Engines that sample groups."""
