"""One Cholesky factorisation, then two triangular solves per target."""

import torch
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans
from mf_scale.solvers.base import Solution, Solver


class Direct(Solver):
    """Exact and fastest for small n. It stores one n x n float64 matrix."""

    @staticmethod
    def bytes_needed(rows: int) -> int:
        return 8 * rows**2

    def _factor(self) -> None:
        count = len(self.operator)
        matrix = self.shift.new_empty(count, count)
        for rows in spans(count, 256):
            matrix[rows] = self.operator.rows(rows)
        matrix.diagonal().add_(self.shift[:, 0])
        condition = matrix.trace() / self.shift.min()
        self._residual_bound = float(condition) * torch.finfo(torch.float64).eps
        # The transpose is in LAPACK's order, so the factor can overwrite it without a copy.
        failed = matrix.new_empty((), dtype=torch.int32)
        self._lower, _ = torch.linalg.cholesky_ex(matrix.T, out=(matrix.T, failed))
        if failed:
            raise InputError("ridge is too small for this kernel matrix to be factored; raise it.")

    def solve(self, targets: Tensor, start: Solution | None = None) -> Solution:
        halfway = torch.linalg.solve_triangular(self._lower, targets, upper=False)
        coefficients = torch.linalg.solve_triangular(self._lower.T, halfway, upper=True)
        if self._residual_bound <= self.tolerance:
            return Solution(coefficients, targets, self._residual_bound, converged=True)
        # So ill-conditioned that the residual has to be measured.
        image = self._apply(coefficients)
        residual = self._relative(targets - image, targets)
        return Solution(coefficients, image, residual, residual <= self.tolerance)
