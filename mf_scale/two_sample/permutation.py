"""Defines `mmd_test`, a permutation test that takes linear time.

Each sample's rows are dealt at random into groups of one size, and only the groups' sums of features
are kept. If the samples have one distribution, the groups are exchangeable. So permuting them gives a
test whose level is exact, however the statistics are combined. The groups of a series are runs of
rows, which are nearly exchangeable if they are long.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.data.arrays import to_numpy
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.kernels.stationary import RBF
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.options import checked_seed, is_auto, whole_number
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.runtime.transfers import send
from mf_scale.two_sample.discrepancy import discrepancy, from_feature_sums
from mf_scale.two_sample.geometry import Geometry
from mf_scale.two_sample.groups import Groups
from mf_scale.two_sample.marks import Marks
from mf_scale.two_sample.samples import Samples
from mf_scale.two_sample.series import Series

_BANDWIDTHS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16  # In median distances.
_FEATURES = 256  # For each bandwidth.
_LEVEL = 0.05
_NOVELTY_ALLOWANCE = 5  # So that `_novelty_p_values` adds little to the false alarms.
_STILL = 1e-3  # A statistic that varies less than this is constant, but for rounding.


@dataclass(frozen=True)
class MMDTest:
    """The result of `mmd_test`.

    Attributes:
        statistic: an estimate of `mmd(x, y)`, from the test's own features.
        p_value: the chance of so large a difference if both samples have one distribution.
        column_p_values: the same for each column alone, the most different first. They allow for
            the number of columns.
        block: how many consecutive rows were kept together, at least. It is 1 for independent rows.
    """

    statistic: float
    p_value: float
    column_p_values: dict[Any, float]
    block: int = 1

    @property
    def columns(self) -> list[Any]:
        """The columns that differ at the 5% level, the most different first."""
        return [name for name, chance in self.column_p_values.items() if chance <= _LEVEL]

    def __repr__(self) -> str:
        return (
            f"MMDTest(statistic={self.statistic:.3g}, p_value={self.p_value:.3g}, "
            f"columns={self.columns})"
        )


@explaining_exhaustion()
def mmd_test(
    x: Any,
    y: Any,
    *,
    block: int | str = "auto",
    permutations: int = 1999,
    device: str | torch.device = "auto",
    seed: int = 0,
) -> MMDTest:
    """Test whether the rows of `y` have the distribution of the rows of `x`.

    Args:
        x: the reference, as a (rows, columns) array, tensor, DataFrame or memory map, or an iterator
            of chunks. Cells may be text or missing. Give the readings of a series in their order.
        y: the new sample, likewise.
        block: how many consecutive rows to keep together, because they depend on each other.
            "auto" measures that, and 1 declares the rows independent.
        permutations: the least possible p-value is one over one more than this.

    Returns:
        The p-value, and the columns that differ.

    Example:
        >>> before, now = np.random.default_rng(0).normal(size=(2, 200, 3))
        >>> result = mf.mmd_test(before, now + [0, 1, 0])
        >>> result.p_value < 0.01, result.columns
        (True, [1])
    """
    permutations = whole_number("permutations", permutations, most=10**5)
    seed, device, given = checked_seed(seed), resolve_device(device), Samples.of(x, y)
    small, large = sorted(given.both, key=len)
    lengths, rng = (len(small), len(large)), np.random.default_rng([seed, 21])
    width = len(given.columns)
    if is_auto(block):
        series = Series.of(given, seed)
    else:
        block = whole_number("block", block, most=max(len(small) // 2, 1))
        series = Series(given, block, np.full(width, block > 1), np.ones(width))
    groups = Groups.of(lengths, series.block, permutations, rng, device)
    features = _Features.of(series.samples, seed, device)
    parts = (
        features.sums(series.samples.blocks(rows, device), sizes, groups.are_consecutive, rng)
        for rows, sizes in zip((small, large), groups.sizes, strict=True)
    )
    waves, *counts = map(torch.cat, zip(*parts, strict=True))
    overall, columns = _scores(groups, waves, features.marks, counts)

    if series.samples is given:
        statistic = from_feature_sums(groups.totals(waves[:, 0]), lengths, 1.0)
    else:
        statistic = discrepancy(given, None, "features", device, seed)
    direct, largest = series.level_p_values, columns.amax(1)
    if groups.are_consecutive:
        direct = np.minimum(direct, _novelty_p_values(series, groups, features.marks, counts))
    levels = direct.clip(1 / (permutations + 1), 1).tolist()
    chances = {
        given.columns[k]: min(_share_reaching(largest, columns[0, k]), levels[k])
        for k in columns[0].argsort(descending=True, stable=True).tolist()
    }
    return MMDTest(
        statistic,
        min(_share_reaching(overall, overall[0]), *levels),
        dict(sorted(chances.items(), key=lambda item: item[1])),
        series.block,
    )


@dataclass(frozen=True)
class _Features:
    """Fourier features at each bandwidth, and marks for each column and then for `_radii`."""

    geometry: Geometry
    embedder: FourierEmbedder
    marks: list[Marks]

    @classmethod
    def of(cls, samples: Samples, seed: int, device: torch.device) -> "_Features":
        cells = samples.pilot(seed)
        geometry = Geometry.of(cells, samples.has_labels)
        pilot = geometry.pilot(cells)
        kernel = RBF(variance=len(_BANDWIDTHS)).with_lengthscale(geometry.lengthscales(pilot, seed))
        maps = [
            FourierEmbedder.fit(pilot, kernel, _FEATURES, torch.float32, seed + k)
            for k in range(len(_BANDWIDTHS))
        ]
        frequencies = torch.cat(
            [each.frequencies / b for each, b in zip(maps, _BANDWIDTHS, strict=True)], dim=1
        )
        columns = zip(cells.T, geometry.centre, geometry.scales, strict=True)
        radii = _radii(torch.from_numpy(pilot.pooled), maps[0]).numpy()
        marks = [Marks.of(*each, device) for each in (*columns, (radii, 1.0, 1.0))]
        return cls(geometry, replace(maps[0], frequencies=frequencies), marks)

    def sums(
        self, blocks: Iterator[Tensor], sizes: np.ndarray, in_order: bool, rng: np.random.Generator
    ) -> list[Tensor]:
        """For groups of these sizes: (groups, bandwidths, any) waves, and each mark's counts."""
        zeros = self.marks[0].edges.new_zeros
        waves = zeros(len(sizes), self.embedder.features)
        counts = [zeros(len(sizes), len(each.edges) + 1) for each in self.marks]
        for block in blocks:
            if in_order:
                dealt = np.diff(sizes.cumsum().clip(max=len(block)), prepend=0)
            else:
                dealt = rng.multivariate_hypergeometric(sizes, len(block))
                block = block.index_select(0, send(rng.permutation(len(block)), block.device))
            sizes, used = sizes - dealt, np.flatnonzero(dealt)
            points = self.geometry.points(block)
            found = self.embedder.sums(points, np.r_[0, dealt[used].cumsum()], None)
            waves.index_add_(0, send(used, block.device), found)
            groups = send(used.repeat(dealt[used]), block.device)
            columns = *block.T.contiguous().double(), _radii(points, self.embedder)
            for total, marks, values in zip(counts, self.marks, columns, strict=True):
                total += marks.counts(values, groups, len(sizes))
        waves = waves.unflatten(1, (2, len(_BANDWIDTHS), -1)).transpose(1, 2).flatten(2)
        return [waves, *(each.cumsum(1) for each in counts)]


def _radii(points: Tensor, embedder: FourierEmbedder) -> Tensor:
    """The distance from the centre shows a change in all spreads. Adding 1 keeps rounding relative."""
    scaling = embedder.centre, np.array(embedder.kernel.lengthscale)
    centre, scales = (send(each, points.device) for each in scaling)
    return 1 + torch.linalg.vector_norm((points - centre) / scales, dim=1)


def _scores(
    groups: Groups, waves: Tensor, marks: list[Marks], counts: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """For each assignment, how different the samples look in all, and in each column."""
    by_bandwidth = torch.column_stack([groups.squared_norms(each) for each in waves.unbind(1)])
    below = map(Marks.below_quantiles, marks, counts)
    ranked = torch.column_stack([groups.squared_norms(each) for each in below])
    by_column, by_radius = ranked[:, :-1], ranked[:, -1]
    broken = _by_rare_events(groups, list(map(Marks.broken, marks[:-1], counts)))
    rare = broken.maximum(_by_rare_events(groups, list(map(Marks.repeats, marks[:-1], counts))))
    # A change may be in one column or spread over many, so both the largest and the sum count.
    columns = _standardised(by_column)
    largest = columns.amax(1)
    largest = (largest - largest.mean()) / (largest.std() + _STILL)
    joint = _standardised(torch.column_stack([by_bandwidth, by_radius, by_column.sum(1)]))
    overall = torch.column_stack([joint, largest, rare.amax(1)])
    if groups.are_consecutive:
        overall, columns, rare = map(_ranked, (overall, columns, rare))
    return overall.amax(1), columns.maximum(rare)


def _ranked(scores: Tensor) -> Tensor:
    """Sums of a few blocks are far from Gaussian, so ranks are compared. The scores break ties."""
    table = scores.T.contiguous()
    return torch.searchsorted(table.sort().values, table - 1e-6).T + scores / 100


def _novelty_p_values(
    series: Series, groups: Groups, marks: list[Marks], counts: list[Tensor]
) -> np.ndarray:
    """For each column, the chance that some kind of cell is so often in `y`, and never in `x`.

    A burst fills too few blocks for their permutations to notice it, so its rows count singly.
    """
    most, events, (x, y) = [], 0, map(len, series.samples.both)
    for own, both, is_series in zip(marks, counts, series.is_series, strict=False):
        totals = groups.totals(both) if x <= y else groups.totals(both).flip(0)
        kinds = [own.broken(totals, are_apart=is_series)]
        if not is_series:
            kinds.append(own.repeats(totals))
        in_x, in_y = to_numpy(torch.cat(kinds, dim=1))
        most.append(in_y[in_x == 0].max(initial=0))
        events += int(np.count_nonzero(in_x + in_y))
    return _NOVELTY_ALLOWANCE * max(events, 1) * (y / (x + y)) ** np.array(most)


def _by_rare_events(groups: Groups, counts: list[Tensor]) -> Tensor:
    """(assignments, columns) the largest deviance, as a normal score that allows for all events."""
    counts = [each[:, each.sum(0) > 0] for each in counts]
    allowance = 2 * math.log(max(sum(each.shape[1] for each in counts), 1))
    largest = [pad(groups.deviances(each), (0, 1)).amax(1) for each in counts]
    return _signed_root(torch.column_stack(largest) - allowance, 2)


def _standardised(squares: Tensor) -> Tensor:
    """The cube root of a sum of squares is nearly Gaussian, so the results can be compared."""
    roots = _signed_root(squares, 3)
    return (roots - roots.mean(0)) / (roots.std(0) + _STILL)


def _signed_root(values: Tensor, degree: int) -> Tensor:
    return values.sign() * values.abs() ** (1 / degree)


def _share_reaching(values: Tensor, observed: Tensor) -> float:
    return float((values >= observed - 1e-6).double().mean())
