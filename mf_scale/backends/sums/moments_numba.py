"""Sums of each column's squashed values and of their squares, in one compiled loop.

A few agents' columns are taken as one flat run, so that the loop fills vectors at any width.
"""

from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.backends.sums.moments_torch import FARTHEST, SQUASH_LIMIT
from mf_scale.backends.sums.threads import compiled, sum_in_parallel

_RUN, _TASK = 128, 2**19  # In numbers.
_ONE, _BEND, _FARTHEST = np.float32([1, SQUASH_LIMIT**-2, FARTHEST])


@compiled("contract")
def _add_run(run: Any, centres: Any, rates: Any, shares: Any, firsts: Any, seconds: Any) -> None:
    for i in range(len(run)):
        standard = (run[i] - centres[i]) * rates[i]
        # The last term turns infinity into NaN.
        z = min(max(np.float32(standard), -_FARTHEST), _FARTHEST) + np.float32(0 * standard)
        squashed = np.float64(z / np.sqrt(_ONE + _BEND * z * z))
        weighted = squashed * shares[i]
        firsts[i] += weighted
        seconds[i] += weighted * squashed


@compiled()
def _sum_populations(flat: Any, offsets: Any, weights: Any, table: Any, out: Any) -> None:
    """Write each population's moment sums to `out`. An empty `weights` means all ones."""
    centres, rates, shares, firsts, seconds = table[0], table[1], table[2], table[3], table[4]
    width = out.shape[1] // 2
    agents = len(centres) // width
    for population in range(len(offsets) - 1):
        begin, end = offsets[population], offsets[population + 1]
        for start in range(begin, end, agents):
            stop = min(start + agents, end)
            for agent in range(stop - start if len(weights) else 0):
                for column in range(width):
                    shares[agent * width + column] = weights[start + agent]
            _add_run(flat[start * width : stop * width], centres, rates, shares, firsts, seconds)
        for column in range(width):
            first = second = 0.0
            for agent in range(min(agents, end - begin)):
                place = np.uintp(agent * width + column)
                first, second = first + firsts[place], second + seconds[place]
                firsts[place] = seconds[place] = 0
            out[population, column], out[population, width + column] = first, second


def moment_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, scales: Tensor
) -> Tensor:
    """See `moments_torch.moment_sums`."""
    flat, width = values.numpy().reshape(-1), len(centre)
    weighting = np.empty(0) if weights is None else weights.numpy()
    columns = np.zeros((5, width))
    columns[0], columns[1], columns[2] = centre.numpy(), 1 / scales.numpy(), 1
    agents = max(_RUN // width // 8 * 8, 8)  # A multiple of 8 leaves no vector part empty.

    def write(ends: np.ndarray, out: np.ndarray) -> None:
        _sum_populations(flat, ends, weighting, np.tile(columns, agents), out)

    return sum_in_parallel(offsets, 2 * width, write, max(_TASK // width, 1))
