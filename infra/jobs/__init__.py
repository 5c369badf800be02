"""Defines a job: its spec, its folder, its journal, and the interface of the runtimes that run it."""
