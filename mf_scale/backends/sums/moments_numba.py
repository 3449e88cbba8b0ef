"""Sums of each column's squashed values and of their squares, in one compiled loop.

A few agents' columns are taken as one flat run, so that the loop fills vectors at any width.
"""

from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.backends.cpu.compiling import compiled, inlined
from mf_scale.backends.cpu.lanes import (
    DOUBLE_LANES,
    LANES,
    clamped,
    inverse_root,
    load,
    store,
    widened,
)
from mf_scale.backends.sums.moments_torch import FARTHEST, SQUASH_LIMIT
from mf_scale.backends.sums.tasks import sum_in_parallel

_RUN, _TASK = 1024, 2**19  # In numbers.
_BEND = SQUASH_LIMIT**-2


@inlined
def _squash(values: Any, scaling: Any, run: Any, table: Any) -> None:
    centres, rates = scaling[0], scaling[1]
    for i in range(len(values)):
        standard = (values[i] - centres[i]) * rates[i]
        run[i] = standard + 0 * standard  # Infinity becomes NaN.
    for start in range(0, len(values), LANES):
        z = clamped(load(run, start), -FARTHEST, FARTHEST)
        store(table, start, widened(z * inverse_root(z * z * _BEND + 1.0)))


@compiled("contract")
def _sum_populations(
    flat: Any, offsets: Any, weights: Any, scaling: Any, scratch: Any, out: Any
) -> None:
    """Write each population's moment sums to `out`. An empty `weights` means all ones."""
    (run, table, sums), width = scratch, out.shape[1] // 2
    agents = len(scaling[0]) // width
    for population in range(len(offsets) - 1):
        end = offsets[population + 1]
        for start in range(offsets[population], end, agents):
            count = min(agents, end - start)
            _squash(flat[start * width : (start + count) * width], scaling, run, table)
            for column in range(0, width, DOUBLE_LANES):
                firsts, seconds = load(sums[0], column), load(sums[1], column)
                for agent in range(count):
                    squashed = load(table, agent * width + column)
                    weighted = squashed * (weights[start + agent] if len(weights) else 1.0)
                    firsts, seconds = firsts + weighted, seconds + weighted * squashed
                store(sums[0], column, firsts)
                store(sums[1], column, seconds)
        for column in range(width):
            out[population, column] = sums[0, column]
            out[population, width + column] = sums[1, column]
            sums[0, column] = sums[1, column] = 0


def moment_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, scales: Tensor
) -> Tensor:
    """See `moments_torch.moment_sums`."""
    flat, width = values.numpy().reshape(-1), len(centre)
    weighting, agents = np.empty(0) if weights is None else weights.numpy(), max(_RUN // width, 1)
    scaling = np.tile([centre.numpy(), 1 / scales.numpy()], agents)

    def write(ends: np.ndarray, out: np.ndarray) -> None:
        # Vectors read past the end of a row. What they find there is never used.
        run = np.zeros(agents * width + LANES, np.float32)
        squashed, sums = np.zeros(len(run)), np.zeros((2, width + DOUBLE_LANES))
        _sum_populations(flat, ends, weighting, scaling, (run, squashed, sums), out)

    return sum_in_parallel(offsets, 2 * width, write, max(_TASK // width, 1))
