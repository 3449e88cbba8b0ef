"""A model of how a few coordinates of a population move, and what can be planned with it.

In the order of a fit: `latent` finds a `view`. Then `backup` has `learning` fit the `model` in it,
and has `planning` adjust its rewards. After the iteration, `memory` keeps the filter.
"""
