"""Fits the state-space model by expectation maximisation. Start at `learn`."""
