"""Feature sums for many agents with one or two columns, at a cost per agent independent of F.

Each agent is spread over the nearest points of a grid by a B-spline of degree 7, and the features are
summed over the grid instead. Spreading multiplies the wave of frequency f by sinc(f h)^8, which is
divided out, and adds aliases of relative size (f h / (1 - f h))^8, which the spacing h keeps small.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.interpolate import BSpline, PPoly
from torch import Tensor

from mf_scale.backends.cpu.compiling import compiled, inlined
from mf_scale.backends.cpu.lanes import DOUBLE_LANES, load, store
from mf_scale.backends.sums.choose import FeatureSums
from mf_scale.backends.sums.tasks import sum_in_parallel
from mf_scale.runtime.memory import aligned_zeros

_ORDER = DOUBLE_LANES
_TURNS_PER_CELL = 0.16  # At the highest frequency. This keeps aliases under 2e-6 per column.
_RUN = 128  # Agents that are located together.
_FEWEST_AGENTS, _FEWEST_PER_POPULATION = 2**16, 256
_MOST_CELLS, _MOST_WAVES = 2**17, 2**20  # These bound the memory.
# A sample of agents sets the grid's extent. Golden-ratio positions avoid any period in the data.
_SAMPLE = np.arange(2048) * (5**0.5 - 1) / 2 % 1
_TAILS = 1, 20, 100  # How many sampled agents a candidate grid leaves out on each side.
_MARGIN = 0.15
# Measured costs of setting up a grid, of spreading an agent along a column, and of one grid line at
# one frequency. The unit is summing one agent, or one cell, at one frequency.
_FIXED_COST, _SPREAD_COST, _LINE_COST = 6e6, 45, 130


class _Scratch(NamedTuple):
    places: Any  # (_RUN,)
    corners: Any  # (d, _RUN) integers.
    splines: Any  # (d, _RUN, _ORDER)
    # (cells, _ORDER) sums for the points from each cell on. Overlapping stores would be slow.
    strips: Any


@dataclass(frozen=True, eq=False)
class Grid:
    """Along each column, point k lies at centre + (first + k) * spacing."""

    centre: Tensor
    frequencies: Tensor
    spacing: np.ndarray
    first: np.ndarray
    shape: np.ndarray

    @classmethod
    def plan(
        cls, values: Tensor, populations: int, centre: Tensor, frequencies: Tensor
    ) -> "Grid | None":
        """The cheapest grid for these agents, or None if summing them directly costs less."""
        (agents, width), count = values.shape, frequencies.shape[1]
        if width > 2 or agents < max(_FEWEST_AGENTS, _FEWEST_PER_POPULATION * populations):
            return None
        highest = np.abs(frequencies.numpy()).max(axis=1)
        sample = values.numpy().take((_SAMPLE * agents).astype(np.int64), axis=0).T.copy()
        with np.errstate(all="ignore"):
            spacing = _TURNS_PER_CELL / np.where(highest > 0, highest, 1e-100)
            places = np.sort((sample - centre.numpy()[:, None]) / spacing[:, None])
        best, lowest = None, float(agents * count)
        for tail in _TAILS:
            low, high = places[:, tail], places[:, -1 - tail]
            if not (np.abs([low, high]) < 2**20).all():
                continue
            margin = _MARGIN * (high - low) + _ORDER
            first, shape = np.floor(low - margin), np.ceil(high - low + 2 * margin)
            is_off = (places < first[:, None]) | (places > (first + shape)[:, None])
            missed = is_off.sum() / len(_SAMPLE)
            cost = _FIXED_COST + agents * (_SPREAD_COST * width + missed * count)
            cost += count * (populations * shape.prod() + _LINE_COST * shape.sum())
            if cost < lowest and shape.prod() <= _MOST_CELLS and count * shape.sum() <= _MOST_WAVES:
                best = cls(centre, frequencies, spacing, first, shape.astype(np.int64))
                lowest = cost
        return best

    def feature_sums(
        self, values: Tensor, offsets: np.ndarray, weights: Tensor | None, directly: FeatureSums
    ) -> Tensor:
        """Compute `FeatureSums`. Agents that are off the grid or NaN are passed to `directly`."""
        table, is_off = values.numpy(), np.zeros(len(values), dtype=bool)
        weighting = np.empty(0) if weights is None else weights.numpy()
        axes = self.centre.numpy(), 1 / self.spacing, self.first, self.shape
        cells, width = int(self.shape.prod()), len(self.shape)

        tasks = 2 * math.ceil(len(values) / max(2**18, 16 * cells))
        task = math.ceil(len(values) / tasks)
        shapes = (_RUN,), (width, _RUN, _ORDER), (cells, _ORDER)

        def write(ends: np.ndarray, out: np.ndarray) -> None:
            places, splines, strips = map(aligned_zeros, shapes)
            scratch = _Scratch(places, np.empty((width, _RUN), np.int32), splines, strips)
            _spread(table, ends, weighting, axes, _polynomials(), scratch, is_off, out)

        sums = self._transform(sum_in_parallel(offsets, cells, write, task))
        if len(off := np.flatnonzero(is_off)):
            populations = np.searchsorted(offsets, off, "right") - 1
            owners, starts = np.unique(populations, return_index=True)
            own_weights = None if weights is None else torch.from_numpy(weighting[off])
            outliers, ends = torch.from_numpy(table[off]), np.r_[starts, len(off)]
            sums[owners] += directly(outliers, ends, own_weights, self.centre, self.frequencies)
        return sums

    def _transform(self, masses: Tensor) -> Tensor:
        """Turn the (m, cells) grid weights into (m, 2 F) feature sums, one column at a time."""
        *others, last = map(self._waves, range(len(self.shape)))
        table = torch.view_as_real(last).flatten(1)
        parts = []
        for grids in masses.split(max(2**17 * len(last) // (masses.shape[1] * table.shape[1]), 1)):
            sums = torch.view_as_complex((grids.view(-1, len(last)) @ table).unflatten(1, (-1, 2)))
            parts.append(sums.view(-1, *others[0].shape).mul_(others[0]).sum(1) if others else sums)
        return torch.view_as_real(torch.cat(parts)).mT.flatten(1)

    def _waves(self, column: int) -> Tensor:
        """(points, F) complex waves along one column, with the spline's damping undone."""
        per_cell = self.frequencies[column] * self.spacing[column]
        points = torch.from_numpy(self.first[column] + np.arange(self.shape[column]))
        angles = torch.outer(points, 2 * math.pi * per_cell)
        gains = per_cell.sinc() ** -_ORDER
        return torch.complex(gains * angles.cos(), gains * angles.sin())


@cache
def _polynomials() -> np.ndarray:
    """The spline's weights on the nearest points, as polynomials. Row p is the coefficient of t^p.

    t is the distance, in cells, from the fourth of those points to the agent.
    """
    pieces = PPoly.from_spline(BSpline.basis_element(np.arange(_ORDER + 1)))
    return pieces.c[::-1, _ORDER - 1 : 2 * _ORDER - 1][:, ::-1].copy()


@inlined
def _locate(agents: Any, axes: Any, polynomials: Any, scratch: _Scratch) -> None:
    """Along each column, find each agent's first grid point (-1 if outside) and spline weights."""
    centre, rates, first, shape = axes
    for column in range(len(centre)):
        middle, rate, shift = centre[column], rates[column], first[column] + _ORDER // 2 - 1
        places, corners, splines = scratch.places, scratch.corners[column], scratch.splines[column]
        limit = shape[column] - _ORDER + 1
        for i in range(len(agents)):
            places[i] = (agents[i, column] - middle) * rate - shift
        for i in range(len(agents)):
            below = np.floor(places[i])
            corners[i] = below if (below >= 0) & (below < limit) else -1.0
            places[i] -= below
        for i in range(len(agents)):
            spline = load(polynomials, (_ORDER - 1) * _ORDER)
            for power in range(_ORDER - 2, -1, -1):
                spline = spline * places[i] + load(polynomials, power * _ORDER)
            store(splines, i * _ORDER, spline)


@compiled("contract")
def _spread(
    values: Any,
    offsets: Any,
    weights: Any,
    axes: Any,
    polynomials: Any,
    scratch: _Scratch,
    is_off: Any,
    out: Any,
) -> None:
    """Write each population's flat grid to `out`. An empty `weights` means ones."""
    _, corners, splines, strips = scratch
    last = values.shape[1] - 1
    stride = axes[3][last] * _ORDER
    for population in range(len(offsets) - 1):
        end = offsets[population + 1]
        for start in range(offsets[population], end, _RUN):
            agents = values[start : min(start + _RUN, end)]
            _locate(agents, axes, polynomials, scratch)
            for i in range(len(agents)):
                row, cell = corners[0, i], corners[last, i] * _ORDER
                if row < 0 or cell < 0:
                    is_off[start + i] = True
                    continue
                weight = weights[start + i] if len(weights) else 1.0
                along = load(splines[last], i * _ORDER) * weight
                if not last:
                    store(strips, cell, load(strips, cell) + along)
                    continue
                for j in range(_ORDER):
                    place = (row + j) * stride + cell
                    store(strips, place, load(strips, place) + along * splines[0, i, j])
        grid = out[population]
        for cell in range(len(grid)):
            grid[cell] = 0
        for cell in range(len(grid) - _ORDER + 1):
            for k in range(_ORDER):
                grid[cell + k] += strips[cell, k]
                strips[cell, k] = 0
