"""A model of how a few coordinates of a population move, and what can be planned with it."""
