"""What all solvers share: set up once, then solve for many targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mf_scale.runtime.blocks import spans
from mf_scale.runtime.group import ALONE, Group
from mf_scale.solvers.kernel import Pairs
from mf_scale.solvers.operator import KernelOperator


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of one solve.

    Attributes:
        coefficients: (n, c).
        image: the system's matrix times the coefficients, which a warm start reuses.
        residual: |targets - image| / |targets| in the worst column.
        steps: conjugate-gradient steps taken.
    """

    coefficients: Tensor
    image: Tensor
    residual: float
    converged: bool
    steps: int = 0


class Solver(ABC):
    """Solves (K + n ridge / weights) coefficients = targets to a relative residual of `tolerance`."""

    def __init__(self, tolerance: float, seed: int = 0, group: Group = ALONE) -> None:
        self.tolerance, self.seed, self.group = tolerance, seed, group

    def prepare(
        self, operator: KernelOperator, ridge: float, weights: Tensor | None = None
    ) -> Self:
        """Do all the work that does not depend on the targets. `weights` are (n,) and positive."""
        ones = operator.pairs.points.new_ones(len(operator), 1)
        self.operator = operator
        self.shift = self.group.sum(ones) * ridge / (ones if weights is None else weights[:, None])
        self._factor()
        return self

    @staticmethod
    @abstractmethod
    def bytes_needed(rows: int) -> int:
        """The size of what `prepare` keeps."""

    @abstractmethod
    def _factor(self) -> None: ...

    @abstractmethod
    def solve(self, targets: Tensor, start: Solution | None = None) -> Solution:
        """Solve for (n, c) float64 targets. `start` is an earlier solution of this solver."""

    def variance(self, queries: Pairs) -> Tensor:
        """The (m,) predictive variance of the matching Gaussian process, at one solve per query."""
        kernel = self.operator.kernel
        variance = kernel.diagonal(queries.points)
        for rows in spans(len(variance), 64):
            cross = kernel.matrix(self.operator.pairs, queries.take(rows))
            variance[rows] -= self.group.sum(cross * self.solve(cross).coefficients)
        return variance.clamp_min(0)

    def _apply(self, vectors: Tensor) -> Tensor:
        return self.operator @ vectors + self.shift * vectors

    def _relative(self, errors: Tensor, targets: Tensor) -> float:
        sizes = self.group.norm(targets).clamp_min(torch.finfo(torch.float64).tiny)
        return float((self.group.norm(errors) / sizes).max())
