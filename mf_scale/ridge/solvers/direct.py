"""One Cholesky factorisation, then two triangular solves per target."""

import torch
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.ridge.solvers.base import UNFACTORABLE, RidgeSystem, Solution, Solver
from mf_scale.runtime.blocks import tile_rows
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.shrinking import Blocks


class Direct(Solver):
    """Exact and fastest for small n. It stores one n x n float64 matrix."""

    def __init__(self, system: RidgeSystem) -> None:
        self.system, self._residual_bound = system, system.rounding_bound()
        count, points = len(system.operator), system.operator.pairs.points
        matrix = large_empty((count, count), points.dtype, points.device)
        for rows, block in Blocks(tile_rows(points)).map(system.operator.rows, count):
            matrix[rows] = block
        matrix.diagonal().add_(system.noise[:, 0])
        # The transpose is in LAPACK's order, so the factor can overwrite it without a copy.
        failed = matrix.new_empty((), dtype=torch.int32)
        self.lower, _ = torch.linalg.cholesky_ex(matrix.T, out=(matrix.T, failed))
        if failed:
            raise InputError(UNFACTORABLE)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        halfway = torch.linalg.solve_triangular(self.lower, targets, upper=False)
        coefficients = torch.linalg.solve_triangular(self.lower.T, halfway, upper=True)
        system, residual = self.system, self._residual_bound
        if residual > system.tolerance:  # The bound is too loose, so measure the residual.
            residual = system.partition.relative(targets - system.apply(coefficients), targets)
        amplitude = system.amplitude(targets, coefficients)
        return Solution(coefficients, amplitude, residual, residual <= system.tolerance)
