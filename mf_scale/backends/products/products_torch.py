"""Kernel products in matrix-product tiles, for any device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.kernels.base import Kernel
from mf_scale.kernels.general import General
from mf_scale.kernels.stationary import Radial
from mf_scale.runtime.blocks import spans, tile_entries, tile_rows
from mf_scale.runtime.devices import float32_products_are_safe
from mf_scale.runtime.shrinking import Blocks

_SMALL = 2**15  # Entries. Tiling so few would take longer than computing them.


def torch_product(
    kernel: Kernel, y: Tensor, dtype: torch.dtype = torch.float64
) -> "TiledProduct | LinearProduct | GeneralProduct":
    if isinstance(kernel, General):
        return GeneralProduct(kernel, y)
    return TiledProduct(kernel, y, dtype) if isinstance(kernel, Radial) else LinearProduct(y)


class LinearProduct:
    """A `Product` for the linear kernel. It is two thin matrix products, so it needs no tiles."""

    def __init__(self, y: Tensor) -> None:
        self._y = y

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        return x @ (self._y.T @ vectors)

    def matrix(self, x: Tensor) -> Tensor:
        return x @ self._y.T


class GeneralProduct:
    """A `Product` whose tiles gpytorch computes, always in float64."""

    def __init__(self, kernel: General, y: Tensor) -> None:
        self._kernel, self._y, self._blocks = kernel, y, Blocks(512)

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        def multiply(rows: slice) -> Tensor:
            sums = vectors.new_zeros(rows.stop - rows.start, vectors.shape[1])
            for columns in spans(len(self._y), tile_entries(x.device) // 2 // len(sums)):
                sums.addmm_(self._kernel.matrix(x[rows], self._y[columns]), vectors[columns])
            return sums

        return torch.cat([sums for _, sums in self._blocks.map(multiply, len(x))])

    def matrix(self, x: Tensor) -> Tensor:
        return self._kernel.matrix(x, self._y)


class TiledProduct:
    """A `Product` and a `RoundTrip`, in tiles that are small enough to stay in the cache."""

    def __init__(self, kernel: Radial, y: Tensor, dtype: torch.dtype = torch.float64) -> None:
        height, self._width = (256, 512) if y.device.type == "cpu" else (4096, 8192)
        self._kernel, self._blocks, self._centre = kernel, Blocks(height), y.mean(0)
        factor = _with_norms(y, self._centre)
        factor[:, :-2] *= -2
        factor[:, -2:] = factor[:, -2:].flip(1)
        self._right = factor.mul_(kernel.stretch).to(y.dtype if kernel.needs_float64 else dtype)

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        right = self._right
        if right.dtype == torch.float32 and not float32_products_are_safe(x.device):
            right = right.double()
        if self._right.dtype == torch.float64 and x.shape[0] * right.shape[0] <= _SMALL:
            return self.matrix(x) @ vectors
        result = vectors.new_empty(len(x), vectors.shape[1])
        rounded, sizes = normalised(vectors, right.dtype)

        def multiply(rows: slice) -> Tensor:
            left = _with_norms(x[rows], self._centre).to(right.dtype)
            sums = torch.zeros_like(result[rows])
            for columns in spans(len(right), self._width * self._blocks.size // len(left)):
                sums += self._kernel.profile(left @ right[columns].T) @ rounded[columns]
            return sums

        for rows, sums in self._blocks.map(multiply, len(x)):
            result[rows] = sums
        return result.mul_(sizes)

    def round_trip(self, x: Tensor, vectors: Tensor, factors: Tensor) -> Tensor:
        right = self._right.double()

        def multiply(rows: slice) -> Tensor:
            entries = self._kernel.profile(_with_norms(x[rows], self._centre) @ right.T)
            return back_product(entries, entries @ vectors, factors[rows])

        parts = (part for _, part in Blocks(tile_rows(right)).map(multiply, len(x)))
        return sum(parts, factors.new_zeros(len(right), factors.shape[1]))

    def matrix(self, x: Tensor) -> Tensor:
        """The dense (m, n) matrix k(x_i, y_j), for a product made in float64."""
        return self._kernel.profile(self.stretched_distances(x))

    def stretched_distances(self, x: Tensor) -> Tensor:
        return _with_norms(x, self._centre) @ self._right.T


def back_product(entries: Tensor, values: Tensor, factors: Tensor) -> Tensor:
    """The second half of a `RoundTrip`."""
    return entries.T @ (factors * pad(values, (0, factors.shape[1] - values.shape[1]), value=1.0))


def normalised(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scale each column to at most 1, so that it fits float32's range. Also return the scales."""
    sizes = vectors.abs().amax(0).clamp_min(1e-300)
    return (vectors / sizes).to(dtype), sizes


def _with_norms(points: Tensor, centre: Tensor) -> Tensor:
    """[x, |x|^2, 1] for centred x, which makes squared distances one matrix product."""
    centred = points - centre
    norms = (centred * centred).sum(1, keepdim=True)
    return torch.cat([centred, norms, torch.ones_like(norms)], dim=1)
