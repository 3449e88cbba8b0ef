"""Feature sums in plain torch, for any device."""

import math

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import clip_offsets, spans


def feature_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, frequencies: Tensor
) -> Tensor:
    """See `FeatureSums`. All in float64, one tile of agents at a time."""
    count = frequencies.shape[1]
    sums = centre.new_zeros(len(offsets) - 1, 2, count)
    tile = 2**17 if values.device.type == "cpu" else 2**25
    for agents in spans(len(values), max(1, tile // count)):
        first, ends = clip_offsets(offsets, agents)
        sizes = torch.as_tensor(np.diff(ends), device=values.device)
        turns = (values[agents] - centre) @ frequencies
        angles = turns.sub_(turns.round()).mul_(2 * math.pi)
        for half, wave in enumerate((angles.cos(), angles.sin())):
            if weights is not None:
                wave *= weights[agents, None]
            # Unlike index_add_, this adds in a fixed order on a GPU.
            sums[first : first + len(sizes), half] += torch.segment_reduce(
                wave, "sum", lengths=sizes, unsafe=True
            )
    return sums.flatten(1)
