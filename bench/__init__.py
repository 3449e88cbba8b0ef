"""Benchmarks. Each runs the library beside its peers, in one process, and prints a table."""
