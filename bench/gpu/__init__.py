"""The GPU path's tests and benchmarks."""
