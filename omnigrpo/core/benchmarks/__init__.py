"""Benchmarks. Most run beside a peer: another library that does the same work."""
