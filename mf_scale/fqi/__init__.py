"""Fitted Q-iteration, and the policy that it leads to."""
