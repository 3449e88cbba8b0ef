"""Defines `mmd_test`, a permutation test that takes linear time.

Each sample's rows are dealt at random into groups of one size, and only the groups' sums of features
are kept. If the samples have one distribution, the groups are exchangeable. So permuting them gives a
test whose level is exact, however the statistics are combined.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from mf_scale.data.arrays import Array
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.pilot import Pilot
from mf_scale.kernels.stationary import RBF
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.options import checked_seed, whole_number
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.two_sample.discrepancy import from_feature_sums
from mf_scale.two_sample.samples import Samples, blocks_of

_BANDWIDTHS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16  # In median distances.
_FEATURES = 256  # For each bandwidth.
_QUANTILES = special.ndtr(np.linspace(-2.2, 2.2, 12))
_GROUPS = 256, 1024  # At most, of the smaller sample and of the larger one.
_LEVEL = 0.05
_STILL = 1e-3  # A statistic that varies less than this is constant, but for rounding.


@dataclass(frozen=True)
class MMDTest:
    """The result of `mmd_test`.

    Attributes:
        statistic: an estimate of `mmd(x, y)`, from the test's own features.
        p_value: the chance of so large a difference if both samples have one distribution.
        column_p_values: the same for each column alone, the most different first. They allow for
            the number of columns.
    """

    statistic: float
    p_value: float
    column_p_values: dict[Any, float]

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
    permutations: int = 1999,
    device: str | torch.device = "auto",
    seed: int = 0,
) -> MMDTest:
    """Test whether the rows of `x` and of `y` are independent draws from one distribution.

    Args:
        x, y: (rows, columns) arrays, tensors, DataFrames or memory maps, or iterators of chunks.
        permutations: the least possible p-value is one over one more than this.
    """
    permutations = whole_number("permutations", permutations, most=10**5)
    seed, device, samples = checked_seed(seed), resolve_device(device), Samples.of(x, y)
    pilot, rng = samples.pilot(seed), np.random.default_rng([seed, 21])
    small, large = sorted(samples[:2], key=len)
    size = -(-len(small) // _GROUPS[0])
    groups = len(small) // size, min(len(large) // size, _GROUPS[1])
    # The rows that are left over make a last group of each sample, which is never moved.
    sizes = [
        np.r_[[size] * k, len(rows) - k * size]
        for k, rows in zip(groups, (small, large), strict=True)
    ]
    features = _Features.of(pilot, seed, device)
    parts = (
        features.sums(rows, each, rng) for rows, each in zip((small, large), sizes, strict=True)
    )
    waves, below = map(torch.cat, zip(*parts, strict=True))

    chosen = waves.new_tensor(_assignments(groups, permutations, rng))
    weights = waves.new_tensor(np.concatenate(sizes))
    # These weigh the groups into the smaller sample's sum, less its share of everyone's.
    contrasts = (chosen - len(small) / weights.sum()) / len(small) ** 0.5
    shares = below.sum(0) / weights.sum()
    below *= (shares * (1 - shares)).rsqrt().nan_to_num(posinf=0)
    by_bandwidth, ranked = (_squared_norms(contrasts, each) for each in (waves, below))
    by_column, by_radius = ranked[:, :-1], ranked[:, -1]
    # A change may be in one column or spread over many, so both the largest and the sum count.
    columns = _standardised(by_column)
    largest = columns.amax(1)
    joint = _standardised(torch.column_stack([by_bandwidth, by_radius, by_column.sum(1)]))
    overall = joint.amax(1).maximum((largest - largest.mean()) / (largest.std() + _STILL))

    order = columns[0].argsort(descending=True, stable=True).tolist()
    sums = torch.stack([each[:, 0].sum(0) for each in waves.tensor_split([groups[0] + 1])])
    return MMDTest(
        from_feature_sums(sums, (len(small), len(large)), 1.0),
        _share_reaching(overall, overall[0]),
        {samples.columns[k]: _share_reaching(largest, columns[0, k]) for k in order},
    )


@dataclass(frozen=True)
class _Features:
    """Fourier features at each bandwidth, and whether each of `_ranked` is at most its `edges`."""

    embedder: FourierEmbedder
    edges: Tensor

    @classmethod
    def of(cls, pilot: Pilot, seed: int, device: torch.device) -> "_Features":
        kernel = RBF(variance=len(_BANDWIDTHS)).with_lengthscale(pilot.lengthscales(seed))
        maps = [
            FourierEmbedder.fit(pilot, kernel, _FEATURES, torch.float32, seed + k)
            for k in range(len(_BANDWIDTHS))
        ]
        frequencies = torch.cat(
            [each.frequencies / b for each, b in zip(maps, _BANDWIDTHS, strict=True)], dim=1
        )
        ranked = _ranked(torch.as_tensor(pilot.pooled, device=device), maps[0])
        edges = ranked.quantile(ranked.new_tensor(_QUANTILES), dim=1, interpolation="nearest")
        # If many rows tie at an edge, those below it and those at it must be told apart.
        edges = torch.cat([edges, edges.nextafter(edges - 1 - edges.abs())]).sort(0).values
        return cls(replace(maps[0], frequencies=frequencies), edges.T.contiguous())

    def sums(
        self, rows: Array, sizes: np.ndarray, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """For random groups of these sizes: (groups, bandwidths, any) and (groups, columns, any)."""
        (width, levels), device = self.edges.shape, self.edges.device
        waves = self.edges.new_zeros(len(sizes), self.embedder.features)
        counts = self.edges.new_zeros(len(sizes), width, levels + 1)
        firsts = torch.arange(width, device=device)[:, None] * (levels + 1)
        for block in blocks_of(rows, device):
            dealt = rng.multivariate_hypergeometric(sizes, len(block))
            sizes, used = sizes - dealt, np.flatnonzero(dealt)
            block = block.index_select(
                0, torch.as_tensor(rng.permutation(len(block)), device=device)
            )
            waves[used] += self.embedder.sums(block, np.r_[0, dealt[used].cumsum()], None)
            bins = torch.searchsorted(self.edges, _ranked(block, self.embedder)).add_(firsts)
            bins += torch.as_tensor(used.repeat(dealt[used]) * counts[0].numel(), device=device)
            counts += bins.flatten().bincount(minlength=counts.numel()).view_as(counts)
        waves = waves.unflatten(1, (2, len(_BANDWIDTHS), -1)).transpose(1, 2).flatten(2)
        return waves, counts.cumsum(2)[:, :, :-1]


def _ranked(rows: Tensor, embedder: FourierEmbedder) -> Tensor:
    """(d + 1, n) the columns, and the distance from the centre, which shows a change in all spreads."""
    centre, scales = embedder.centre.to(rows.device), embedder.kernel.lengthscale
    radii = torch.linalg.vector_norm((rows - centre) / centre.new_tensor(scales), dim=1)
    return torch.cat([rows.T.double(), radii[None]])


def _assignments(
    groups: tuple[int, int], permutations: int, rng: np.random.Generator
) -> np.ndarray:
    """Flags for the groups that make the smaller sample. The first row has the true ones."""
    true = np.arange(sum(groups)) < groups[0]
    flags = np.vstack([true, rng.permuted(np.tile(true, (permutations, 1)), axis=1)])
    return np.insert(flags, [groups[0], sum(groups)], [True, False], axis=1)


def _squared_norms(contrasts: Tensor, sums: Tensor) -> Tensor:
    """(assignments, kernels), from (groups, kernels, features) sums."""
    return torch.column_stack([(contrasts @ each).square().sum(1) for each in sums.unbind(1)])


def _standardised(squares: Tensor) -> Tensor:
    """The cube root of a sum of squares is nearly Gaussian, so the results can be compared."""
    roots = squares ** (1 / 3)
    return (roots - roots.mean(0)) / (roots.std(0) + _STILL)


def _share_reaching(values: Tensor, observed: Tensor) -> float:
    return float((values >= observed - 1e-6).double().mean())
