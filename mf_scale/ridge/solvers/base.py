"""What all solvers share: set up once, then solve for many targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial

import torch
from torch import Tensor

from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.operator import KernelOperator
from mf_scale.ridge.pairs import Pairs, thinned
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.storage import Tree

UNFACTORABLE = (
    "ridge is too small for this kernel matrix to be factored; raise it, and check that the kernel "
    "is positive definite."
)


class Method(StrEnum):
    DIRECT = "direct"
    NYSTROM = "nystrom"
    CG = "cg"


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


@dataclass(frozen=True, eq=False)
class RidgeSystem:
    """(K + diag(n ridge / weights)) alpha = y, to a relative residual of `tolerance`.

    `weights` are (n,) and positive. `seed` picks the centres and pivots. With `stops_at_noise`, a
    solver may also stop once its error is far below that which the targets' noise causes.
    """

    operator: KernelOperator
    ridge: float
    tolerance: float
    seed: int = 0
    weights: Tensor | None = None
    stops_at_noise: bool = False

    @property
    def partition(self) -> RowPartition:
        return self.operator.partition

    @property
    def count(self) -> int:
        """Everyone's rows."""
        return len(self.operator.source.classes)

    @cached_property
    def noise(self) -> Tensor:
        """(n, 1) what is added to the diagonal: each row's noise variance."""
        return (self.count * self.ridge / self._weights).expand(len(self.operator), 1)

    @cached_property
    def precisions(self) -> Tensor:
        return (self._weights / (self.count * self.ridge)).expand(len(self.operator), 1)

    @property
    def _weights(self) -> Tensor:
        """Equal ones are held once."""
        one = self.operator.source.classes.new_ones(1, dtype=torch.float64)
        return (one if self.weights is None else self.weights)[:, None]

    def apply(self, vectors: Tensor) -> Tensor:
        return self.operator @ vectors + self.noise * vectors

    def basis(self, centres: Centres, dtype: torch.dtype = torch.float64) -> Basis:
        """The leader chooses, since rounding could make other ranks choose differently."""
        kernel, pairs = self.operator.kernel, self.operator.source
        choose = partial(Basis.choose, kernel, pairs, centres, self.ridge, self.seed, dtype)
        tree = self.partition.ranks.broadcast(lambda: choose().to_message())
        return Basis.from_message(tree, kernel, pairs, dtype)

    def uncertainty(self, basis: Basis) -> Uncertainty:
        return Uncertainty.of(basis, basis.gram(self.operator, self.precisions, self.partition))

    def rounding_bound(self) -> float:
        """How large a relative residual float64 alone could cause."""
        diagonal = self.operator.kernel.diagonal(thinned(self.operator.source))
        trace = self.count * diagonal.mean() + self.partition.sum(self.noise)
        return float(trace / self.partition.min(self.noise)) * torch.finfo(torch.float64).eps

    def amplitude(self, targets: Tensor, coefficients: Tensor) -> Tensor:
        # Both are scaled first, since large targets over a small ridge can overflow.
        sizes = self.partition.max(targets.abs()).clamp_min(torch.finfo(torch.float64).tiny)
        misfit = self.partition.mean(targets / sizes * (coefficients / sizes))
        return sizes * misfit.clamp_min(0).sqrt()


class Solver(ABC):
    """Its constructor does all the work that does not depend on the targets."""

    system: RidgeSystem
    is_iterative = False

    @abstractmethod
    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        """Solve for (n, c) float64 targets. An iterative solver may stop at a residual of `slack`."""

    @property
    def support(self) -> Pairs:
        """The pairs whose kernel functions the coefficients weigh."""
        return self.system.operator.everyone

    def uncertainty(self) -> Uncertainty:
        return self.system.uncertainty(self.system.basis(Centres(MOST_CENTRES, MOST_CENTRES)))

    def snapshot(self) -> Tree:
        """What later solves would start from, over everyone's rows."""
        return {}

    def restore(self, snapshot: Tree) -> None:  # noqa: B027
        """Go on from the snapshot of a solver for the same system."""
