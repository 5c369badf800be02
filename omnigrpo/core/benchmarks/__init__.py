"""Benchmarks, each run beside its peer."""
