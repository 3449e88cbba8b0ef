"""Sums of each column's squashed values and of their squares, in plain torch."""

import numpy as np
from torch import Tensor

from mf_scale.backends.sums.tiles import sum_in_tiles

SQUASH_LIMIT = 3.0
FARTHEST = 1e12  # Values are clamped to this, which is still safe to square in float32.


def squash(standard: Tensor) -> Tensor:
    """Nearly the identity within one unit of zero, and never past `SQUASH_LIMIT`."""
    bounded = standard.clamp(-FARTHEST, FARTHEST) + 0 * standard  # Infinity becomes NaN.
    return bounded * (1 + (bounded / SQUASH_LIMIT).square()).rsqrt()


def moment_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, scales: Tensor
) -> Tensor:
    """(m, 2 d) sums of weight * [u, u^2], for u = squash((value - centre) / scales).

    `scales` is (d,) float64. The other arguments are those of `FeatureSums`.
    """

    def powers(agents: Tensor) -> tuple[Tensor, Tensor]:
        squashed = squash((agents - centre) / scales)
        return squashed, squashed.square()

    return sum_in_tiles(values, offsets, weights, len(centre), powers)
