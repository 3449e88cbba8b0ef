"""Sums of each column's squashed values and of their squares, in one compiled loop."""

from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.backends.sums.moments_torch import FARTHEST, SQUASH_LIMIT
from mf_scale.backends.sums.threads import compiled, sum_in_parallel

_RUN = 256  # Agents copied out of one column at a time, so that the sum can use SIMD.
_ONE, _BEND = np.float32(1), np.float32(SQUASH_LIMIT**-2)


@compiled("contract", "reassoc")
def _add_run(run: Any, weights: Any) -> tuple[float, float]:
    first = second = 0.0
    for i in range(len(run)):
        # The last term turns infinity into NaN.
        z = np.float32(min(max(run[i], -FARTHEST), FARTHEST) + 0 * run[i])
        squashed = np.float64(z / np.sqrt(_ONE + _BEND * z * z))
        weighted = squashed * weights[i]
        first += weighted
        second += weighted * squashed
    return first, second


@compiled()
def _sum_populations(
    values: Any, offsets: Any, weights: Any, centre: Any, rates: Any, run: Any, ones: Any, out: Any
) -> None:
    """Write each population's moment sums to `out`. An empty `weights` means all ones."""
    width = len(centre)
    for population in range(len(offsets) - 1):
        end = offsets[population + 1]
        for place in range(2 * width):
            out[population, place] = 0
        for start in range(offsets[population], end, _RUN):
            agents = values[start : min(start + _RUN, end)]
            shares = weights[start:] if len(weights) else ones
            for column in range(width):
                middle, rate = centre[column], rates[column]
                for i in range(len(agents)):
                    run[i] = (agents[i, column] - middle) * rate
                first, second = _add_run(run[: len(agents)], shares)
                out[population, column] += first
                out[population, width + column] += second


def moment_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, scales: Tensor
) -> Tensor:
    """See `moments_torch.moment_sums`."""
    table, middles, rates = values.numpy(), centre.numpy(), 1 / scales.numpy()
    weighting, ones = np.empty(0) if weights is None else weights.numpy(), np.ones(_RUN)

    def write(ends: np.ndarray, out: np.ndarray) -> None:
        _sum_populations(table, ends, weighting, middles, rates, np.empty(_RUN), ones, out)

    return sum_in_parallel(offsets, 2 * len(middles), write)
