"""Kernel ridge regression on vectors. This layer knows nothing of rewards or agents."""
