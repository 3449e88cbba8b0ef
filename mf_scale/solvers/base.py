"""What all solvers share: set up once, then solve for many targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mf_scale.runtime.group import ALONE, Group
from mf_scale.solvers.basis import Basis, Centres
from mf_scale.solvers.kernel import Pairs
from mf_scale.solvers.operator import KernelOperator
from mf_scale.solvers.uncertainty import MOST_CENTRES, Uncertainty

UNFACTORABLE = "ridge is too small for this kernel matrix to be factored; raise it."


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of one solve.

    Attributes:
        coefficients: (s, c), one row for each of the solver's `support`.
        amplitude: (c,) the likeliest scale of the matching Gaussian process, in the targets' units.
        residual: the system's relative residual, in the worst column.
        steps: conjugate-gradient steps taken.
        mix: if no product was needed, where this lies on the `Trail` of the solutions that took one.
    """

    coefficients: Tensor
    amplitude: Tensor
    residual: float
    converged: bool
    steps: int = 0
    mix: Tensor | None = None


class Solver(ABC):
    """Kernel ridge regression with noise n ridge / weights, to a relative residual of `tolerance`."""

    def __init__(self, tolerance: float, seed: int = 0, group: Group = ALONE) -> None:
        self.tolerance, self.seed, self.group = tolerance, seed, group

    def prepare(
        self, operator: KernelOperator, ridge: float, weights: Tensor | None = None
    ) -> Self:
        """Do all the work that does not depend on the targets. `weights` are (n,) and positive."""
        ones = operator.pairs.points.new_ones(len(operator), 1)
        self.operator, self.ridge = operator, ridge
        self.shift = self.group.sum(ones) * ridge / (ones if weights is None else weights[:, None])
        self._factor()
        return self

    @abstractmethod
    def _factor(self) -> None: ...

    @abstractmethod
    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        """Solve for (n, c) float64 targets. An iterative solver may stop at a residual of `slack`."""

    @property
    def support(self) -> Pairs:
        """The pairs whose kernel functions the coefficients weigh."""
        return self.operator.pairs

    def uncertainty(self) -> Uncertainty:
        kernel, pairs = self.operator.kernel, self.operator.pairs
        basis = Basis.choose(
            kernel, pairs, Centres(MOST_CENTRES, MOST_CENTRES), self.ridge, self.seed
        )
        return Uncertainty.of(basis, basis.gram(pairs, 1 / self.shift, self.group))

    def _apply(self, vectors: Tensor) -> Tensor:
        return self.operator @ vectors + self.shift * vectors

    def _rounding_bound(self) -> float:
        """How large a relative residual float64 alone could cause."""
        condition = self.group.sum(self.operator.diagonal() + self.shift[:, 0]) / self.shift.min()
        return float(condition) * torch.finfo(torch.float64).eps

    def _amplitude(self, targets: Tensor, coefficients: Tensor) -> Tensor:
        # Scaled first, since large targets over a small ridge can overflow.
        sizes = self.group.max(targets.abs()).clamp_min(torch.finfo(torch.float64).tiny)
        return sizes * self.group.mean(targets / sizes * (coefficients / sizes)).clamp_min(0).sqrt()
