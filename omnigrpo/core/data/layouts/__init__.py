"""Readers for the layouts that data sets have on disk. Each turns its files into raw rows."""
