"""Kernel products on a CPU in one compiled loop, which stores no block of the matrix.

The entries are float32, but they are multiplied and summed in float64. The product is then linear in
its vectors, so rounding cannot keep an iteration from converging.
"""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.cpu.lanes import (
    LANES,
    clamped,
    inverse_root,
    load,
    load_wide,
    power_of_two,
    remainder,
    store,
    widened,
    zeros,
)
from mf_scale.backends.cpu.threads import compiled, in_parallel, inlined
from mf_scale.kernels.stationary import Radial
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.memory import aligned_zeros

# A Matern kernel is (1 + r + this r^2) exp(-r). The RBF kernel is known by its negative stretch.
_QUADRATIC_TERMS = {"rbf": 0.0, "matern32": 0.0, "matern52": 1 / 3}
_TILE = 32  # Rows of y whose entries stay in the cache.
_SIDE = 4096  # Of a task. It is fixed, so that the thread count cannot change the rounding.
_LOG2_E = math.log2(math.e)
# A fit of 2^x on |x| <= 1/2, which is good to 3e-9.
_P1, _P2, _P3 = 0.6931472056, 0.2402264846, 0.05550329012
_P4, _P5, _P6 = 0.009618373277, 0.001339985783, 0.0001537071549


@inlined
def _exp(x: Any) -> Any:
    exponent = clamped(x * _LOG2_E, -100.0, 0.0)
    f = remainder(exponent)
    power = (((((f * _P6 + _P5) * f + _P4) * f + _P3) * f + _P2) * f + _P1) * f + 1.0
    return power * power_of_two(exponent - f)


@compiled("contract")
def _multiply(x: Any, y: Any, vectors: Any, form: Any, scratch: Any, out: Any) -> None:
    """Each lane takes one row of x. `form` is the kernel's stretch and its quadratic term."""
    (stretch, quadratic), (columns, distances, tile, sums) = form, scratch
    for first in range(0, len(x), LANES):
        count = min(LANES, len(x) - first)
        for i in range(count):
            for k in range(x.shape[1]):
                columns[k, i] = x[first + i, k]
        for start in range(0, len(y), _TILE):
            others, weights = y[start : start + _TILE], vectors[start : start + _TILE]
            # Several short loops keep more work in flight than one long loop.
            for j in range(len(others)):
                squares = zeros()
                for k in range(x.shape[1]):
                    gaps = load(columns, k * LANES) - others[j, k]
                    squares = squares + gaps * gaps
                squares = squares * stretch
                store(
                    distances,
                    j * LANES,
                    squares if stretch < 0 else squares * inverse_root(squares + 1e-30),
                )
            for j in range(len(others)):
                r = load(distances, j * LANES)
                entries = (
                    _exp(r) if stretch < 0 else _exp(r * -1.0) * ((r * quadratic + 1.0) * r + 1.0)
                )
                store(tile, j * LANES, widened(entries))
            for c in range(vectors.shape[1]):
                total = load_wide(sums, c * LANES)
                for j in range(len(others)):
                    total = total + load_wide(tile, j * LANES) * weights[j, c]
                store(sums, c * LANES, total)
        for c in range(vectors.shape[1]):
            for i in range(count):
                out[first + i, c] = sums[c, i]
            store(sums, c * LANES, widened(zeros()))


class NumbaProduct:
    """See `Product`. The points are rounded to float32 as they are, so they should be centred."""

    def __init__(self, kernel: Radial, y: Tensor) -> None:
        self._form = np.float32(kernel.stretch), np.float32(_QUADRATIC_TERMS[kernel.name])
        self._y = y.float().contiguous().numpy()

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        left, right, y = x.contiguous().numpy(), vectors.contiguous().numpy(), self._y
        shapes = [(rows, LANES) for rows in (y.shape[1], _TILE, _TILE, right.shape[1])]
        dtypes = np.float32, np.float32, np.float64, np.float64

        def multiply(task: tuple[slice, slice]) -> np.ndarray:
            rows, others = task
            out = np.empty((rows.stop - rows.start, right.shape[1]))
            scratch = tuple(map(aligned_zeros, shapes, dtypes))
            _multiply(left[rows], y[others], right[others], self._form, scratch, out)
            return out

        tasks = list(product(spans(len(left), _SIDE), spans(len(y), _SIDE)))
        result = np.zeros((len(left), right.shape[1]))
        for (rows, _), part in zip(tasks, in_parallel(multiply, tasks), strict=True):
            result[rows] += part
        return torch.from_numpy(result)
