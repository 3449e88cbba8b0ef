"""The outer kernel for classes that resemble each other by degrees."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.ridge.pairs import PairKernel, Pairs


@dataclass(frozen=True, eq=False, kw_only=True)
class FactoredKernel(PairKernel):
    """B(a, a') k(x, x'), where B holds the inner products of the classes' (A, r) `loadings`."""

    loadings: Tensor

    def factors(self, pairs: Pairs) -> list[Tensor]:
        return [self.variance * self.loadings @ self.loadings[pairs.classes].T]

    def distances(self, pairs: Pairs, classes: Tensor) -> Tensor:
        apart = self.loadings[pairs.classes] - self.loadings[classes]
        return super().diagonal(pairs) * apart.square().sum(1)

    def diagonal(self, pairs: Pairs) -> Tensor:
        return super().diagonal(pairs) * self.loadings.square().sum(1)[pairs.classes]

    def unexplained(
        self, points: Tensor, block: Tensor, classes: Tensor, explains: Tensor
    ) -> Tensor:
        """(m, A) the variances of `Uncertainty`, given `block`, which is k(points, its centres)."""
        weights = self.variance * self.loadings[classes].T
        parts = torch.stack([(block * each) @ explains for each in weights], dim=1)
        explained = (self.loadings @ (parts @ parts.mT) * self.loadings).sum(2)
        prior = self.variance * self.base.diagonal(points)
        return prior[:, None] * self.loadings.square().sum(1) - explained
