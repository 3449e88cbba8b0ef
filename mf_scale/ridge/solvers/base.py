"""What all solvers share: set up once, then solve for many targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.operator import KernelOperator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.storage.archive import Tree

UNFACTORABLE = "ridge is too small for this kernel matrix to be factored; raise it."


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of one solve.

    Attributes:
        coefficients: (s, c), one row for each of the solver's `support`.
        amplitude: (c,) the likeliest scale of the matching Gaussian process, in the targets' units.
        residual: the system's relative residual, in the worst column.
        steps: conjugate-gradient steps taken.
        mix: if no product was needed, where this lies in the `RecycledSubspace` of earlier solutions.
    """

    coefficients: Tensor
    amplitude: Tensor
    residual: float
    converged: bool
    steps: int = 0
    mix: Tensor | None = None


class Solver(ABC):
    """Kernel ridge regression with noise n ridge / weights, to a relative residual of `tolerance`."""

    def __init__(self, tolerance: float, seed: int = 0) -> None:
        self.tolerance, self.seed = tolerance, seed

    def prepare(
        self, operator: KernelOperator, ridge: float, weights: Tensor | None = None
    ) -> Self:
        """Do all the work that does not depend on the targets. `weights` are (n,) and positive."""
        ones = operator.pairs.points.new_ones(len(operator), 1)
        self.operator, self.group, self.ridge = operator, operator.group, ridge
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
        return self.operator.everyone

    def uncertainty(self) -> Uncertainty:
        basis = self._choose_basis(Centres(MOST_CENTRES, MOST_CENTRES))
        return Uncertainty.of(basis, basis.gram(self.operator.pairs, 1 / self.shift, self.group))

    def to_tree(self) -> Tree:
        """What later solves would start from, over everyone's rows."""
        return {}

    def restore(self, tree: Tree) -> None:  # noqa: B027
        """Go on from the `to_tree` of a solver that was prepared alike."""

    def _choose_basis(self, centres: Centres) -> Basis:
        kernel, pairs = self.operator.kernel, self.operator.everyone
        tree = self.group.ranks.broadcast(
            lambda: Basis.choose(kernel, pairs, centres, self.ridge, self.seed).to_tree()
        )
        return Basis.from_tree(tree, kernel, pairs)

    def _apply(self, vectors: Tensor) -> Tensor:
        return self.operator @ vectors + self.shift * vectors

    def _rounding_bound(self) -> float:
        """How large a relative residual float64 alone could cause."""
        trace = self.group.sum(self.operator.diagonal() + self.shift[:, 0])
        return float(trace / self.group.min(self.shift)) * torch.finfo(torch.float64).eps

    def _amplitude(self, targets: Tensor, coefficients: Tensor) -> Tensor:
        # Scaled first, since large targets over a small ridge can overflow.
        sizes = self.group.max(targets.abs()).clamp_min(torch.finfo(torch.float64).tiny)
        return sizes * self.group.mean(targets / sizes * (coefficients / sizes)).clamp_min(0).sqrt()
