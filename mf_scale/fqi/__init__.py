"""Fitted Q-iteration: the Bellman steps."""
