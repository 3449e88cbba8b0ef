"""Benchmarks. Each runs the library beside its peers, and prints tables."""
