"""Nystrom centres: a few pairs whose kernel functions approximate those of all the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products.choose import BACKENDS
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.operator import KernelOperator
from mf_scale.ridge.pairs import AnyPairs, Columns, PairKernel, Pairs
from mf_scale.ridge.pivoting import pivoted_cholesky
from mf_scale.runtime.blocks import spans, tile_rows
from mf_scale.runtime.shrinking import Blocks
from mf_scale.storage import Tree

_CANDIDATES = 4096
# Whitening magnifies the rounding of kernel values, by up to one over the root of this.
JITTERS = {torch.float64: 1e-12, torch.float32: 1e-6}
_MISSED_OVER_NOISE = 2.0
_STRIP = 128  # Triangular and symmetric products go by strips of columns, and skip the other half.


class Centres(NamedTuple):
    """How many centres to take. Past `least`, more are added while the error exceeds the noise."""

    least: int
    most: int


def candidate_count(rows: int, centres: int) -> int:
    return min(rows, max(_CANDIDATES, 2 * centres))


@dataclass(frozen=True, eq=False)
class Basis:
    """features(x) = K(x, centres) @ whitening, whose inner products approximate K.

    `whitening` is upper triangular, so the first centres make a basis of their own.

    Attributes:
        rows: where the centres are among the pairs that they were chosen from.
        suffices: whether their approximation error is small compared with the noise.
    """

    kernel: PairKernel
    rows: Tensor
    centres: Pairs
    whitening: Tensor
    suffices: bool = False

    @classmethod
    def choose(
        cls,
        kernel: PairKernel,
        pairs: AnyPairs,
        centres: Centres,
        ridge: float,
        seed: int,
        dtype: torch.dtype = torch.float64,
    ) -> "Basis":
        """By randomly pivoted Cholesky, which also stops once the centres span every other pair.

        `dtype` is that of the kernel values which the basis will be applied to.
        """
        count = candidate_count(len(pairs.classes), centres.most)

        def enough(chosen: int) -> float:
            # Noise adds a variance of about the ridge per centre, so a smaller error is not noticed.
            return _MISSED_OVER_NOISE * ridge * chosen * count if chosen >= centres.least else 0.0

        candidates = torch.as_tensor(
            kernel.pick_evenly(pairs, count, seed), device=pairs.classes.device
        )
        operator = KernelOperator(kernel, pairs.take(candidates), BACKENDS["torch"], torch.float64)
        _, pivots, missed = pivoted_cholesky(operator, min(centres.most, count), enough, seed)
        rows = candidates[pivots if len(pivots) else slice(1)]
        suffices = len(rows) < centres.most or float(missed.sum()) <= enough(len(rows))
        return cls.at(kernel, pairs, rows, suffices, dtype)

    @classmethod
    def at(
        cls,
        kernel: PairKernel,
        pairs: AnyPairs,
        rows: Tensor,
        suffices: bool = False,
        dtype: torch.dtype = torch.float64,
    ) -> "Basis":
        chosen = _rounded(pairs.take(rows), dtype)
        lower = jittered_cholesky(kernel.matrix(chosen, chosen), dtype)
        return cls(kernel, rows, chosen, inverse_factor(lower), suffices)

    def to_message(self) -> Tree:
        """For other ranks, which have the pairs already."""
        return {"rows": self.rows, "whitening": self.whitening, "suffices": self.suffices}

    @classmethod
    def from_message(
        cls, tree: Tree, kernel: PairKernel, pairs: AnyPairs, dtype: torch.dtype
    ) -> "Basis":
        rows, whitening = (tree[name].to(pairs.classes.device) for name in ("rows", "whitening"))
        return cls(kernel, rows, _rounded(pairs.take(rows), dtype), whitening, tree["suffices"])

    def __len__(self) -> int:
        return len(self.rows)

    def leading(self, count: int) -> "Basis":
        first = slice(count)
        whitening = self.whitening[first, first]
        return Basis(self.kernel, self.rows[first], self.centres.take(first), whitening)

    def features(self, pairs: Pairs) -> Tensor:
        return upper_product_(self.columns(pairs), self.whitening)

    def gram(
        self,
        pairs: Pairs | KernelOperator,
        precisions: Tensor,
        partition: RowPartition,
        keep: Tensor | None = None,
    ) -> Tensor:
        """F.T @ F for F = sqrt(precisions) * features(pairs), which is also written to `keep`."""
        gram = torch.zeros_like(self.whitening)
        blocks = Blocks(max(tile_rows(self.rows), 512))
        for rows, scaled in blocks.map(
            lambda rows: self.features(pairs.take(rows)), len(precisions)
        ):
            partition.ranks.check()
            scaled *= precisions[rows].sqrt()
            for strip in spans(len(self), _STRIP):
                gram[: strip.stop, strip].addmm_(scaled[:, : strip.stop].T, scaled[:, strip])
            if keep is not None:
                keep[rows] = scaled
        gram = partition.total(gram.triu_())
        return gram.add_(gram.triu(1).T)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.kernel, self.centres)


def upper_product_(block: Tensor, upper: Tensor) -> Tensor:
    """block @ upper, in place, for an upper triangular matrix."""
    for strip in reversed(list(spans(len(upper), _STRIP))):
        block[:, strip] = block[:, : strip.stop] @ upper[: strip.stop, strip]
    return block


def _rounded(centres: Pairs, dtype: torch.dtype) -> Pairs:
    """The whitening must be for the very points that products in `dtype` see."""
    return centres._replace(points=centres.points.to(dtype).double())


def inverse_factor(lower: Tensor) -> Tensor:
    """The upper triangular U with U @ U.T = inverse(lower @ lower.T)."""
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower.T, identity, upper=True)


def jittered_cholesky(among: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The matrix may be singular, so its diagonal is raised until rounding cannot matter."""
    jitter = JITTERS[dtype] * (float(among.diagonal().max()) or 1.0)
    while True:
        among.diagonal().add_(jitter)
        lower, failed = torch.linalg.cholesky_ex(among)
        if not failed or not among.isfinite().all():
            return lower
        jitter *= 100
