"""Products of agents' Nystrom features before and after a step, in one compiled loop.

The lanes run along the features. Whitening magnifies rounding errors, so the features are computed in
float64. Their products are float32, and each tile's sums move to float64 again.
"""

import math
from typing import Any

import numpy as np

from mf_scale.backends.cpu.compiling import compiled, inlined
from mf_scale.backends.cpu.lanes import (
    HALF_LANES,
    LANES,
    clamped,
    load,
    load_half,
    load_wide,
    square_root,
    store,
    widened,
)
from mf_scale.backends.sums.moments_torch import FARTHEST, SQUASH_LIMIT
from mf_scale.runtime.memory import aligned_zeros

_GROUP = 3  # Rows of a product that share each load. Their sums fill 12 of AVX2's 16 registers.
_TILE = 16 * _GROUP


def _three_rows(loader: Any) -> Any:
    @inlined
    def multiply(left: Any, i: int, right: Any, start: int, depth: int) -> tuple[Any, Any, Any]:
        """Rows i to i + 2 of left @ right, in the lanes from column `start`."""
        a = b = c = loader(right, start) * 0.0
        for k in range(depth):
            row = loader(right, k * right.shape[1] + start)
            a, b, c = a + row * left[i, k], b + row * left[i + 1, k], c + row * left[i + 2, k]
        return a, b, c

    return multiply


_in_float32, _in_float64 = _three_rows(load), _three_rows(load_half)


@inlined
def _matern(squares: Any) -> Any:
    """To within 1e-10, with exp(-r) as the 64th power of a short series."""
    r = clamped(square_root(squares), 0.0, 40.0)
    x = r * (-1 / 64)
    power = (((((x * (1 / 720) + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5) * x + 1.0) * x + 1.0
    for _ in range(6):
        power = power * power
    return power * (r + 1.0)


@inlined
def _write_features(states: Any, rows: Any, roots: Any, basis: Any, raw: Any, out: Any) -> None:
    """Those of the `rows`, times their `roots`."""
    scaling, centres, whitening = basis
    columns, width = states.shape[1], out.shape[1]
    for i in range(len(rows)):
        for k in range(columns):
            z = min(max((states[rows[i], k] - scaling[0, k]) * scaling[1, k], -FARTHEST), FARTHEST)
            raw[i, 1 + k] = z / math.sqrt(1 + z * z * SQUASH_LIMIT**-2)
    for start in range(0, centres.shape[1], HALF_LANES):
        for i in range(len(rows)):
            squares = load_half(centres, start) * 0.0
            for k in range(columns):
                gaps = (
                    load_half(centres, k * centres.shape[1] + start) - raw[i, 1 + k] * scaling[2, k]
                )
                squares = squares + gaps * gaps
            store(raw, i * raw.shape[1] + 1 + columns + start, _matern(squares))
    for start in range(0, whitening.shape[1], HALF_LANES):
        for i in range(0, len(rows), _GROUP):
            a, b, c = _in_float64(raw, i, whitening, start, len(whitening))
            store(out, i * width + start, a * roots[i])
            store(out, (i + 1) * width + start, b * roots[i + 1])
            store(out, (i + 2) * width + start, c * roots[i + 2])


@inlined
def _add_product(left: Any, right: Any, depth: int, out: Any) -> None:
    width = out.shape[1]
    for start in range(0, width, LANES):
        for i in range(0, len(out), _GROUP):
            for j, sums in enumerate(_in_float32(left, i, right, start, depth)):
                place = (i + j) * width + start
                store(out, place, load_wide(out, place) + widened(sums))


@compiled("contract")
def _sum_groups(agents: Any, order: Any, offsets: Any, basis: Any, scratch: Any, out: Any) -> None:
    (states, rewards, weights), (roots, raw, features, transposed) = agents, scratch
    for group in range(len(out)):
        for first in range(offsets[group], offsets[group + 1], _TILE):
            rows = order[first : min(first + _TILE, offsets[group + 1])]
            for i in range(len(rows)):
                roots[i] = math.sqrt(weights[rows[i]])
            for side in range(2):
                _write_features(states[side], rows, roots, basis, raw, features[side])
            for i in range(len(rows)):
                features[1, i, 0] = roots[i] * rewards[rows[i]]
            for k, (left, right) in enumerate(((0, 0), (0, 1), (1, 1))):
                _add_product(transposed[left], features[right], len(rows), out[group, k])


class NumbaGrams:
    """For the features [1, z, matern32(z * rates, centres)] @ whitening, of squashed columns z."""

    def __init__(
        self,
        centre: np.ndarray,
        scales: np.ndarray,
        rates: np.ndarray,
        centres: np.ndarray,
        whitening: np.ndarray,
    ) -> None:
        self._width = whitening.shape[1]
        self._basis = np.stack([centre, 1 / scales, rates]), _padded(centres.T), _padded(whitening)

    def __call__(
        self,
        states: np.ndarray,
        rewards: np.ndarray,
        weights: np.ndarray,
        order: np.ndarray,
        offsets: np.ndarray,
    ) -> np.ndarray:
        """(g, 3, D, D) weighted sums of F.T F, F.T G and G.T G over g groups of agents.

        F and G are the features of the (2, n, d) `states`, but G has the `rewards` in its first
        column. Group k has the rows order[offsets[k] : offsets[k + 1]]. All numbers are float64.
        """
        width, centres = self._width, self._basis[1]
        height, padded = width + -width % _GROUP, width + -width % LANES
        raw = np.ones((_TILE, 1 + sum(centres.shape)))
        features = aligned_zeros((2, _TILE, height + -height % LANES), np.float32)
        scratch = np.zeros(_TILE), raw, features, features.mT
        out = aligned_zeros((len(offsets) - 1, 3, height, padded))
        _sum_groups((states, rewards, weights), order, offsets, self._basis, scratch, out)
        return out[:, :, :width, :width]


def _padded(table: np.ndarray) -> np.ndarray:
    """To whole lanes."""
    height, width = table.shape
    padded = aligned_zeros((height, width + -width % HALF_LANES))
    padded[:, :width] = table
    return padded
