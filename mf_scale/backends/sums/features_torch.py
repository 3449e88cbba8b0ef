"""Feature sums in plain torch, for any device."""

import math

import numpy as np
from torch import Tensor

from mf_scale.backends.sums.tiles import sum_in_tiles


def feature_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, frequencies: Tensor
) -> Tensor:
    """See `FeatureSums`. All in float64, one tile of agents at a time."""

    def waves(agents: Tensor) -> tuple[Tensor, Tensor]:
        turns = (agents - centre) @ frequencies
        angles = turns.sub_(turns.round()).mul_(2 * math.pi)
        return angles.cos(), angles.sin()

    return sum_in_tiles(values, offsets, weights, frequencies.shape[1], waves)
