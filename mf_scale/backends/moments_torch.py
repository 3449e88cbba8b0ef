"""Sums of each column's squashed values and of their squares, in plain torch."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import clip_offsets, spans

SQUASH_LIMIT = 3.0
FARTHEST = 1e12  # Squashes to the limit, and is still safe to square in float32.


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
    sums = centre.new_zeros(len(offsets) - 1, 2 * len(centre))
    tile = 2**17 if values.device.type == "cpu" else 2**25
    for agents in spans(len(values), max(1, tile // len(centre))):
        first, ends = clip_offsets(offsets, agents)
        sizes = torch.as_tensor(np.diff(ends), device=values.device)
        squashed = squash((values[agents] - centre) / scales)
        powers = torch.cat([squashed, squashed.square()], dim=1)
        if weights is not None:
            powers *= weights[agents, None]
        sums[first : first + len(sizes)] += torch.segment_reduce(
            powers, "sum", lengths=sizes, unsafe=True
        )
    return sums
