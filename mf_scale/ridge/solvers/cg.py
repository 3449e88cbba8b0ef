"""The full system, solved through kernel products alone."""

import math
from functools import partial

import torch
from torch import Tensor

from mf_scale.errors import FallbackWarning, warn
from mf_scale.ridge.pivoting import Preconditioner
from mf_scale.ridge.solvers.base import RidgeSystem, Solution, Solver
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.runtime.devices import dtype_name
from mf_scale.storage import Tree


class ConjugateGradients(Solver):
    """Exact to its tolerance at any n, and never stores the matrix.

    Float32 products give way to float64 when they stall, with a warning if `warns`.
    """

    is_iterative = True

    def __init__(self, system: RidgeSystem, warns: bool = True) -> None:
        precondition = Preconditioner(system.operator, system.noise, system.seed)
        self.system, self._warns, self._drift = system, warns, system.rounding_bound()
        self._krylov = Krylov(system.apply, precondition, system.partition, partial(_audit, system))

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        system = self.system
        goal, is_rounded = max(system.tolerance, slack), system.operator.dtype != torch.float64
        found = self._krylov.solve(targets, goal, math.inf if is_rounded else self._drift)
        steps = found.steps
        if is_rounded and not found.residual <= goal:
            if self._warns:
                warn(
                    f"The residual stalled at {found.residual:.1e} in float32, short of "
                    f"{goal:.1e}, so kernel products now run in float64.",
                    FallbackWarning,
                )
            system.operator.dtype = torch.float64
            self._krylov.remeasure()
            found = self._krylov.solve(targets, goal, self._drift)
            steps += found.steps
        amplitude = system.amplitude(targets, found.unknowns)
        coefficients = system.partition.whole(found.unknowns)
        return Solution(coefficients, amplitude, found.residual, found.residual <= goal, steps)

    def snapshot(self) -> Tree:
        return {"krylov": self._krylov.snapshot(), "dtype": dtype_name(self.system.operator.dtype)}

    def restore(self, snapshot: Tree) -> None:
        self._krylov.restore(snapshot["krylov"], self.system.noise.device)
        self.system.operator.dtype = getattr(torch, snapshot["dtype"])


def _audit(system: RidgeSystem, coefficients: Tensor, image: Tensor) -> Tensor:
    """A residual that was computed in float32 can be small by chance, so its error counts too."""
    return system.operator.rounding_error(coefficients, image - system.noise * coefficients)
