"""Kernel products on a CPU in one compiled loop, which holds only a few rows of the matrix at a time.

The entries are float32, but they are multiplied and summed in float64. The product is then linear in
its vectors, so rounding cannot keep an iteration from converging.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.cpu.compiling import compiled, inlined
from mf_scale.backends.cpu.lanes import (
    DOUBLE_LANES,
    LANES,
    clamped,
    folded,
    inverse_root,
    load,
    load_wide,
    power_of_two,
    remainder,
    store,
    widened,
    zeros,
)
from mf_scale.kernels.stationary import LOG2_E, Radial
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.memory import aligned_zeros
from mf_scale.runtime.threads import in_parallel

# A Matern kernel is (1 + r + this r^2) exp(-r). The RBF kernel is known by its negative stretch.
_QUADRATIC_TERMS = {"rbf": 0.0, "matern32": 0.0, "matern52": 1 / 3}
_GROUP = 3  # Rows of y that share each load of x. Their sums fill 12 of AVX2's 16 registers.
_TILE = 8 * _GROUP  # Rows of y whose entries stay in the first cache.
_TASK = 2048  # Rows of x. It is fixed, so that the thread count cannot change the rounding.
# Dot products lose digits in proportion to stretch * |y|^2. Past this, differences are used.
_MOST_CANCELLED = 4.0
# A fit of 2^x on |x| <= 1/2, which is good to 3e-9.
_P1, _P2, _P3 = 0.6931472056, 0.2402264846, 0.05550329012
_P4, _P5, _P6 = 0.009618373277, 0.001339985783, 0.0001537071549


@inlined
def _exp(x: Any) -> Any:
    exponent = clamped(x * LOG2_E, -100.0, 0.0)
    f = remainder(exponent)
    power = (((((f * _P6 + _P5) * f + _P4) * f + _P3) * f + _P2) * f + _P1) * f + 1.0
    return power * power_of_two(exponent - f)


@inlined
def _squared_gaps(columns: Any, norms: Any, y: Any, own: Any, j: int) -> tuple[Any, Any, Any]:
    """From each lane's point to three rows of y.

    `norms` and `own` are minus half of their squared norms, but `own` is positive for a far row.
    """
    if own[j + 2] <= 0:
        a, b, c = norms + own[j], norms + own[j + 1], norms + own[j + 2]
        for k in range(y.shape[1]):
            x = load(columns, k * LANES)
            a, b, c = a + x * y[j, k], b + x * y[j + 1, k], c + x * y[j + 2, k]
        return a * -2.0, b * -2.0, c * -2.0
    a = b = c = zeros()
    for k in range(y.shape[1]):
        x = load(columns, k * LANES)
        u, v, w = x - y[j, k], x - y[j + 1, k], x - y[j + 2, k]
        a, b, c = a + u * u, b + v * v, c + w * w
    return a, b, c


@inlined
def _fill(entries: Any, tile: Any, start: int, columns: Any, norms: Any, kernel: Any) -> int:
    """Write the entries for a tile of y, and a float64 copy of them. Return where that tile stops."""
    y, own, stretch, quadratic = kernel
    stop = min(start + _TILE, len(y))
    # Several short loops keep more work in flight than one long loop.
    for j in range(start, stop, _GROUP):
        a, b, c = _squared_gaps(columns, norms, y, own, j)
        store(entries, j * LANES, a * stretch)
        store(entries, (j + 1) * LANES, b * stretch)
        store(entries, (j + 2) * LANES, c * stretch)
    if stretch > 0:
        for j in range(start, stop):
            squares = clamped(load(entries, j * LANES), 1e-30, 1e4)
            store(entries, j * LANES, squares * inverse_root(squares))
    for j in range(start, stop):
        r = load(entries, j * LANES)
        found = _exp(r) if stretch < 0 else _exp(r * -1.0) * ((r * quadratic + 1.0) * r + 1.0)
        store(entries, j * LANES, found)
        store(tile, (j - start) * LANES, widened(found))
    return stop


@compiled("contract")
def _multiply(x: Any, kernel: Any, vectors: Any, factors: Any, scratch: Any, out: Any) -> None:
    """Each lane takes one row of x. `out` is for the values if there are no `factors` to go back with."""
    columns, entries, tile, sums, returned = scratch
    width, back = vectors.shape[1], factors.shape[1]
    for first in range(0, len(x), LANES):
        count, norms = min(LANES, len(x) - first), zeros()
        for i in range(count):
            for k in range(x.shape[1]):
                columns[k, i] = x[first + i, k]
        for k in range(x.shape[1]):
            column = load(columns, k * LANES)
            norms = norms + column * column
        for c in range(len(sums)):  # Columns past the vectors' are the ones of `RoundTrip`.
            store(sums, c * LANES, widened(zeros()) + (c >= width))
        for start in range(0, len(vectors), _TILE):
            stop = _fill(entries, tile, start, columns, norms * -0.5, kernel)
            for c in range(width):
                total = load_wide(sums, c * LANES)
                for j in range(start, stop):
                    total = total + load_wide(tile, (j - start) * LANES) * vectors[j, c]
                store(sums, c * LANES, total)
        for c in range(out.shape[1]):
            for i in range(count):
                out[first + i, c] = sums[c, i]
        for c in range(back):
            for i in range(LANES):
                sums[c, i] = sums[c, i] * factors[first + i, c] if i < count else 0
        for j in range(len(vectors) if back else 0):
            found = widened(load(entries, j * LANES))
            for c in range(back):
                place, added = (j * back + c) * DOUBLE_LANES, found * load_wide(sums, c * LANES)
                store(returned, place, load(returned, place) + folded(added))


class NumbaProduct:
    """A `Product` and a `RoundTrip`. The points are rounded to float32, so they should be centred."""

    def __init__(self, kernel: Radial, y: Tensor) -> None:
        points = y.float().numpy()
        squares = np.square(points, dtype=np.float64).sum(1)
        # Those near the origin come first. The farthest is repeated, to fill the last group.
        order = np.argsort(squares, kind="stable")
        self._order, self._places = np.pad(order, (0, -len(y) % _GROUP), "edge"), np.argsort(order)
        own = np.where(abs(kernel.stretch) * squares <= _MOST_CANCELLED, -squares / 2, 1)
        form = map(np.float32, (kernel.stretch, _QUADRATIC_TERMS[kernel.name]))
        self._kernel = points[self._order], own[self._order].astype(np.float32), *form

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        values = np.empty((len(x), vectors.shape[1]))
        self._run(x, vectors, x[:, :0], values)
        return torch.from_numpy(values)

    def round_trip(self, x: Tensor, vectors: Tensor, factors: Tensor) -> Tensor:
        return torch.from_numpy(self._run(x, vectors, factors, np.empty((len(x), 0))))

    def _run(self, x: Tensor, vectors: Tensor, factors: Tensor, values: np.ndarray) -> np.ndarray:
        points, by_row = (np.ascontiguousarray(each.numpy()) for each in (x, factors))
        right = np.ascontiguousarray(vectors.numpy()[self._order])
        right[len(vectors) :] = 0
        back = len(right), factors.shape[1]
        heights = x.shape[1], len(right), _TILE, max(vectors.shape[1], factors.shape[1])
        shapes = *((height, LANES) for height in heights), (*back, DOUBLE_LANES)
        dtypes = np.float32, np.float32, np.float64, np.float64, np.float64

        def multiply(rows: slice) -> np.ndarray:
            scratch = tuple(map(aligned_zeros, shapes, dtypes))
            _multiply(points[rows], self._kernel, right, by_row[rows], scratch, values[rows])
            return scratch[-1].sum(2)

        parts = in_parallel(multiply, list(spans(len(x), _TASK)))
        return sum(parts, np.zeros(back))[self._places]
