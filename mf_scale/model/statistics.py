"""Populations' means and spreads in the data's own units."""

import numpy as np
from scipy.sparse import csr_array

from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations, read_agents
from mf_scale.errors import InputError
from mf_scale.runtime.blocks import clip_offsets, spans

_CELLS_AT_ONCE = 2**18


def column_statistics(
    populations: Populations, rows: range, columns: list[int] | None = None
) -> np.ndarray:
    """(2, rows, columns) the weighted means and standard deviations of consecutive populations."""
    offsets = populations.offsets[rows.start : rows.stop + 1]
    width = populations.width if columns is None else len(columns)
    (origins, sums, squares), totals = np.zeros((3, len(rows), width)), np.zeros((len(rows), 1))
    for agents in spans(offsets[-1], _CELLS_AT_ONCE // populations.width + 1, offsets[0]):
        first, ends = clip_offsets(offsets, agents)
        own, ends = slice(first, first + len(ends) - 1), ends - agents.start
        states, weights = read_agents(populations, agents)
        values = to_numpy(states if columns is None else states[:, columns]).astype(np.float64)
        # Each is measured from its own first agent, so that a large offset costs no precision.
        is_new = offsets[own] >= agents.start
        origins[own][is_new] = values[ends[:-1][is_new]]
        weights = np.ones(len(values)) if weights is None else weights
        adding = csr_array((weights, np.arange(len(values)), ends))
        with np.errstate(invalid="ignore", over="ignore"):
            values -= origins[own].repeat(np.diff(ends), axis=0)
            sums[own] += adding @ values
            squares[own] += adding @ np.square(values, out=values)
        totals[own, 0] += np.add.reduceat(weights, ends[:-1])
    if not np.isfinite(squares).all():
        populations.require_finite("populations")
        raise InputError("populations holds values so large that they overflow; rescale them.")
    means = sums / totals
    return np.stack([origins + means, np.sqrt((squares / totals - means**2).clip(min=0))])
