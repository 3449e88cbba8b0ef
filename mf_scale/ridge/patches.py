"""Exact fits to a regression's residuals, on overlapping patches of rows.

A few thousand centres cannot follow fine detail in many rows, but a row's neighbours can. Each query
blends its two nearest patches, with weights that reach zero before a patch is dropped, so the result
is continuous.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.ridge.algebra import squared_distances
from mf_scale.ridge.local_metric import LocalMetric
from mf_scale.ridge.pairs import AnyPairs, thinned
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored

_ROWS, _MOST_CELLS = range(1000, 2**19 + 1), 2**26
_MEMBERS, _ROWS_PER_PATCH = 640, 200
_LLOYD_STEPS, _LLOYD_ROWS = 4, 24  # The second is for each patch.
_AT_ONCE, _ANCHORS_AT_ONCE = 4096, 16
WORTH_KEEPING = 0.96  # Of the squared errors on left-out rows.


def can_patch(rows: int, width: int) -> bool:
    """The model keeps every row, and to find their neighbours takes quadratic time."""
    return rows in _ROWS and rows * width <= _MOST_CELLS


def patch_bytes(rows: int, width: int, targets: int) -> int:
    return rows * (8 * width + 40 * targets + 12 * _ANCHORS_AT_ONCE + 64)


@stored()
class Correction(NamedTuple):
    """What to add to m predictions, and (m,) factors on their deviations, which are 1 far from all rows."""

    shifts: Tensor
    doubts: Tensor


@stored()
@dataclass(frozen=True, eq=False)
class Patches:
    """Of K patches with S members each.

    Attributes:
        rows: all of them, standardised by the `metric`, in float32.
        anchors: (K, d) the patches' middles, as scaled points.
        members: (K, S) the numbers of their rows.
        coefficients: (K, S, c).
    """

    metric: LocalMetric
    rows: Tensor
    anchors: Tensor
    members: Tensor
    coefficients: Tensor

    def __call__(self, points: Tensor) -> Correction:
        scaled = self.metric.scaled(self.metric.standardised(points))
        shifts, nearness = (
            scaled.new_zeros(len(scaled), self.coefficients.shape[2]),
            scaled[:, 0] * 0,
        )
        for patch, queries, shares in self._by_patch(scaled):
            block = self.metric.kernel(squared_distances(scaled[queries], self._scaled(patch)))
            shifts[queries] += shares[:, None] * (block @ self.coefficients[patch])
            nearness[queries] += shares * block.amax(1)
        return Correction(shifts, self._doubts(nearness))

    def at_once(self, points: Tensor) -> Correction:
        """The same without a loop, for a graph. Each query gets its own copy of its patches."""
        scaled = self.metric.scaled(self.metric.standardised(points))
        patches, shares = self._blend(scaled)
        gaps = self.metric.scaled(self.rows[self.members[patches]]) - scaled[:, None, None]
        blocks = self.metric.kernel((gaps * gaps).sum(3)) * shares[:, :, None]
        shifts = (blocks[..., None] * self.coefficients[patches]).sum((1, 2))
        return Correction(shifts, self._doubts(blocks.amax(2).sum(1)))

    def _scaled(self, patch: int) -> Tensor:
        return self.metric.scaled(self.rows[self.members[patch]])

    def _blend(self, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """(m, 2) each query's patches, and their shares."""
        squares, patches = squared_distances(scaled, self.anchors).topk(3, largest=False)
        leads = squares[:, 2:] - squares[:, :2] + 1e-12
        return patches[:, :2], leads / leads.sum(1, keepdim=True)

    def _by_patch(self, scaled: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each patch that is needed, some of its queries, and its share in each."""
        parts = zip(*map(self._blend, scaled.split(_AT_ONCE)), strict=True)
        patches, shares = (torch.cat(each).flatten() for each in parts)
        for patch, places in enumerate(
            patches.argsort(stable=True).split(patches.bincount().tolist())
        ):
            for span in spans(len(places), _AT_ONCE // 4):
                yield patch, places[span] // 2, shares[places[span]]

    def _doubts(self, nearness: Tensor) -> Tensor:
        """As if only the nearest row had been seen. The others' factors are too large to keep."""
        return (1 - (nearness / (self.metric.prior + self.metric.noise)) ** 2).sqrt()

    def solved(self, residuals: Tensor, weights: Tensor, tested: Tensor) -> "LocalFit":
        """With its coefficients, and what it makes of the `tested` rows without seeing them."""
        scaled, asked = (
            self.metric.scaled(self.rows[tested]),
            dict[int, list[tuple[Tensor, Tensor]]](),
        )
        for patch, *rest in self._by_patch(scaled):
            asked.setdefault(patch, []).append((rest[0], rest[1]))
        coefficients = residuals[self.members]
        shifts, nearness = torch.zeros_like(residuals[tested]), scaled[:, 0] * 0
        for patch, members in enumerate(self.members):
            own = self._scaled(patch)
            lower = torch.linalg.cholesky(self.metric.system(own, weights[members]))
            coefficients[patch] = found = torch.cholesky_solve(residuals[members], lower)
            for queries, shares in asked.get(patch, ()):
                block = self.metric.kernel(squared_distances(scaled[queries], own))
                is_itself = (tested[queries, None] == members).double()
                units = torch.linalg.solve_triangular(lower, is_itself.T, upper=False)
                errors = is_itself @ found / units.square().sum(0).clamp_min(1e-300)[:, None]
                unseen = (residuals[tested[queries]] - errors).where(
                    is_itself.any(1)[:, None], block @ found
                )
                shifts[queries] += shares[:, None] * unseen
                nearness[queries] += shares * (block * (1 - is_itself)).amax(1)
        left_out = Correction(shifts, self._doubts(nearness))
        return LocalFit(replace(self, coefficients=coefficients), left_out)


@stored()
class LocalFit(NamedTuple):
    """Both are None if the residuals have no structure."""

    patches: Patches | None = None
    left_out: Correction | None = None


def fit_patches(
    pairs: AnyPairs, residuals: Tensor, weights: Tensor, tested: Tensor, seed: int
) -> LocalFit:
    """On the CPU, where the last three tensors must be. The `tested` rows decide whether it pays."""
    first = LocalMetric.first(thinned(pairs).points.cpu())
    parts = (pairs.take(span).points.cpu() for span in spans(len(residuals), _AT_ONCE))
    rows = torch.cat([first.standardised(each).float() for each in parts])
    units = residuals.square().mean(0).sqrt().clamp_min(1e-150)
    if not (metric := first.trained(rows, residuals / units, weights, seed)):
        return LocalFit()
    scaled = rows * metric.rates.exp().float()
    anchors = _anchors(scaled, seed)
    blank = Patches(metric, rows, anchors.double(), _members(scaled, anchors), residuals[:0])
    fit = blank.solved(residuals, weights, tested)
    assert fit.left_out is not None
    errors = residuals[tested] - fit.left_out.shifts, residuals[tested]
    after, before = (weights[tested] @ (each / units).square().sum(1) for each in errors)
    return fit if after < WORTH_KEEPING * before else LocalFit()


def _anchors(scaled: Tensor, seed: int) -> Tensor:
    """By k-means, on a sample."""
    count = max(len(scaled) // _ROWS_PER_PATCH, 3)
    sample = scaled[pick_rows(len(scaled), _LLOYD_ROWS * count, seed)]
    anchors = sample[torch.arange(count, device=sample.device) % len(sample)]
    for _ in range(_LLOYD_STEPS):
        nearest = _nearest(sample, anchors)[1]
        anchors = anchors.index_add(0, nearest, sample) / (
            1 + nearest.bincount(minlength=count)[:, None]
        )
    return anchors


def _members(scaled: Tensor, anchors: Tensor) -> Tensor:
    """The rows for which an anchor is the nearest, and then those for which it nearly is."""
    own = _nearest(scaled, anchors)[0] - scaled.square().sum(1)
    margins = (
        torch.addmm(-own, each, scaled.T, alpha=-2).add_(each.square().sum(1, keepdim=True))
        for each in anchors.split(_ANCHORS_AT_ONCE)
    )
    return torch.cat(
        [each.topk(min(_MEMBERS, len(scaled)), largest=False).indices for each in margins]
    )


def _nearest(points: Tensor, anchors: Tensor) -> list[Tensor]:
    """The squared distance to each one's nearest anchor, and its number."""
    parts = (squared_distances(each, anchors).min(1) for each in points.split(_AT_ONCE))
    return [torch.cat(each) for each in zip(*parts, strict=True)]
