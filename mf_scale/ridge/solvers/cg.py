"""The full system, solved through kernel products alone."""

import math

import torch
from torch import Tensor

from mf_scale.errors import FallbackWarning, warn
from mf_scale.ridge.pivoting import Preconditioner
from mf_scale.ridge.solvers.base import Solution, Solver
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.runtime.devices import dtype_name
from mf_scale.storage.archive import Tree


class ConjugateGradients(Solver):
    """Exact to its tolerance at any n, and never stores the matrix.

    Float32 products give way to float64 when they stall, with a warning unless that `is_planned`.
    """

    def __init__(self, tolerance: float, seed: int = 0, is_planned: bool = False) -> None:
        super().__init__(tolerance, seed)
        self._is_planned = is_planned

    def _factor(self) -> None:
        precondition = Preconditioner(self.operator, self.shift, self.seed)
        self._krylov = Krylov(self._apply, precondition, self.group, self._audit)
        self._drift = self._rounding_bound()

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        goal, is_rounded = max(self.tolerance, slack), self.operator.dtype != torch.float64
        found = self._krylov.solve(targets, goal, math.inf if is_rounded else self._drift)
        steps = found.steps
        if is_rounded and not found.residual <= goal:
            if not self._is_planned:
                warn(
                    f"The residual stalled at {found.residual:.1e} in float32, short of "
                    f"{goal:.1e}, so kernel products now run in float64.",
                    FallbackWarning,
                )
            self.operator.dtype = torch.float64
            self._krylov.remeasure()
            found = self._krylov.solve(targets, goal, self._drift)
            steps += found.steps
        amplitude = self._amplitude(targets, found.unknowns)
        coefficients = self.group.whole(found.unknowns)
        return Solution(coefficients, amplitude, found.residual, found.residual <= goal, steps)

    def to_tree(self) -> Tree:
        return {"krylov": self._krylov.to_tree(), "dtype": dtype_name(self.operator.dtype)}

    def restore(self, tree: Tree) -> None:
        self._krylov.restore(tree["krylov"], self.shift.device)
        self.operator.dtype = getattr(torch, tree["dtype"])

    def _audit(self, coefficients: Tensor, image: Tensor) -> Tensor:
        """A float32 product can agree with itself and still be off, so its error counts too."""
        return self.operator.rounding_error(coefficients, image - self.shift * coefficients)
