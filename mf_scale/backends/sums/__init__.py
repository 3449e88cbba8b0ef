"""Sums of features over the agents of each population."""
