"""Defines `mmd`, an unbiased estimate of the squared maximum mean discrepancy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import Shape, checked, choose_backend
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.parse import parse_row_kernel
from mf_scale.kernels.stationary import RBF, Radial
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.options import checked_seed, one_of
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.two_sample.geometry import Geometry
from mf_scale.two_sample.samples import Samples

_MOST_EXACT, _FEATURES = 20_000, 2048
_REACH = 1e4  # In scales. Values further out would round away the distances between the others.


@explaining_exhaustion()
def mmd(
    x: Any,
    y: Any,
    *,
    kernel: Any = None,
    method: str = "auto",
    device: str | torch.device = "auto",
    seed: int = 0,
) -> float:
    """Measure how much the distributions of two samples' rows differ. `x` and `y` are as for `mmd_test`.

    Args:
        kernel: as for `KernelRidge`. The default is an RBF kernel on the scaled columns, whose
            lengthscale is the median distance.
        method: "exact" sums over all pairs of rows. "features" takes linear time, with 2,048
            random features. "auto" is exact for up to 20,000 rows in all.

    Returns:
        The squared maximum mean discrepancy. The estimate is unbiased, so it can fall below zero.

    Example:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 300, 1))
        >>> abs(mf.mmd(x, y)) < 0.01, mf.mmd(x, y + 1) > 0.1
        (True, True)
    """
    one_of("method", method, ("auto", "exact", "features"))
    seed, device = checked_seed(seed), resolve_device(device)
    return discrepancy(Samples.of(x, y), kernel, method, device, seed)


def discrepancy(
    samples: Samples, given: Any, method: str, device: torch.device, seed: int
) -> float:
    """`mmd`, with `given` as its kernel."""
    cells, counts = samples.pilot(seed), (len(samples.x), len(samples.y))
    geometry = Geometry.of(cells, samples.has_labels)
    pilot = geometry.pilot(cells)
    kernel = parse_row_kernel(given, torch.from_numpy(pilot.pooled[:, : cells.shape[1]]), RBF)
    if geometry.labels and not isinstance(kernel, Radial):
        raise InputError(
            f"column {samples.columns[min(geometry.labels)]!r} has text or missing cells, which "
            "only an RBF or Matern kernel takes; use one of those, or give numbers."
        )
    lengths = geometry.lengthscales(pilot, seed)
    if kernel.lengthscale is not None:
        kernel = kernel.with_lengthscale(geometry.with_flags(np.array(kernel.lengthscale)))
    else:
        kernel = kernel.with_lengthscale(lengths)
    points = [map(geometry.points, samples.blocks(rows, device)) for rows in samples.both]
    if method == "exact" or (method == "auto" and sum(counts) <= _MOST_EXACT):
        x, y = (torch.cat(list(blocks)).double() for blocks in points)
        if isinstance(kernel, Radial):
            centre = x.new_tensor(pilot.centre())
            reach = x.new_tensor(_REACH * np.maximum(lengths, kernel.lengthscales(len(centre), "")))
            x, y = ((each - centre).clamp(-reach, reach) for each in (x, y))
        return _over_all_pairs(kernel, x, y)
    if not isinstance(kernel, Radial):
        raise InputError(
            "only an RBF or Matern kernel has random features; give method='exact', whose time "
            "grows with the square of the rows."
        )
    embedder = FourierEmbedder.fit(pilot, kernel, _FEATURES, torch.float32, seed)
    sums = torch.stack([_feature_sum(embedder, blocks) for blocks in points])
    return from_feature_sums(sums, counts, kernel.variance)


def from_feature_sums(sums: Tensor, counts: tuple[int, int], variance: float) -> float:
    """`sums` are (2, features). Each row's Fourier features have the squared length `variance`."""
    return _unbiased(sums @ sums.T, variance * sums.new_tensor(counts), counts)


def _unbiased(totals: Tensor, diagonals: Tensor, counts: tuple[int, int]) -> float:
    """From the kernel's (2, 2) sums within and between the samples, less each row with itself."""
    sizes = totals.new_tensor(counts)
    within = (totals.diagonal() - diagonals) / (sizes * (sizes - 1))
    return float(within.sum() - 2 * totals[0, 1] / sizes.prod())


def _feature_sum(embedder: FourierEmbedder, blocks: Iterator[Tensor]) -> Tensor:
    sums = [embedder.sums(each, np.array([0, len(each)]), None) for each in blocks]
    return torch.cat(sums).sum(0)


def _over_all_pairs(kernel: Kernel, x: Tensor, y: Tensor) -> float:
    x, y = (each / each.new_tensor(kernel.lengthscale) for each in (x, y))
    base = kernel.unscaled()
    backend = checked(choose_backend("auto", Shape(base, x.shape[1], 1, torch.float64, x.device)))

    def total(left: Tensor, right: Tensor) -> Tensor:
        return backend(base, right, torch.float64)(left, right.new_ones(len(right), 1)).sum()

    between = total(x, y)
    totals = torch.stack([total(x, x), between, between, total(y, y)]).view(2, 2)
    diagonals = torch.stack([base.diagonal(each).sum() for each in (x, y)])
    return kernel.variance * _unbiased(totals, diagonals, (len(x), len(y)))
