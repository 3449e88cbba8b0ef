"""Kernel ridge regression on tensors. It knows nothing of agents or control."""
