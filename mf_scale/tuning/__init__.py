"""Choosing the hyperparameters that the user left open."""
