"""Preconditioned conjugate gradients that trust only the true residual."""

from dataclasses import replace

import torch
from torch import Tensor

from mf_scale.errors import FallbackWarning, warn
from mf_scale.solvers.base import Solution, Solver
from mf_scale.solvers.preconditioner import Preconditioner, most_pivots

MOST_STEPS = 1000


class ConjugateGradients(Solver):
    """Solves the full system through kernel products alone."""

    @staticmethod
    def bytes_needed(rows: int) -> int:
        return 8 * rows * most_pivots(rows)

    def _factor(self) -> None:
        self._precondition = Preconditioner(self.operator, self.shift, self.seed, self.group)

    def solve(self, targets: Tensor, start: Solution | None = None) -> Solution:
        solution = self._refine(targets, self._starting_point(targets, start))
        if solution.converged or self.operator.dtype == torch.float64:
            return solution
        warn(
            f"The residual stalled at {solution.residual:.1e} in float32, short of "
            f"{self.tolerance:.1e}, so kernel products now run in float64.",
            FallbackWarning,
        )
        self.operator.set_dtype(torch.float64)
        return self._refine(targets, self._measure(targets, solution.coefficients, solution.steps))

    def _starting_point(self, targets: Tensor, start: Solution | None) -> Solution:
        """The earlier solution in the columns where it beats zero."""
        coefficients = image = torch.zeros_like(targets)
        if start is not None:
            helps = self.group.norm(targets - start.image) < self.group.norm(targets)
            coefficients, image = start.coefficients * helps, start.image * helps
        return self._judge(targets, coefficients, image, steps=0)

    def _refine(self, targets: Tensor, best: Solution) -> Solution:
        """Restart from the true residual until it is small enough or no longer halves."""
        limit = best.steps + MOST_STEPS
        goal = 0.7 * self.tolerance * self.group.norm(targets)
        while not best.converged and best.steps < limit:
            update, steps = self._descend(targets - best.image, goal, limit - best.steps)
            latest = self._measure(targets, best.coefficients + update, best.steps + steps)
            if not latest.residual < best.residual / 2:
                return (
                    latest if latest.residual < best.residual else replace(best, steps=latest.steps)
                )
            best = latest
        return best

    def _descend(self, residual: Tensor, goal: Tensor, most_steps: int) -> tuple[Tensor, int]:
        """Conjugate gradients from zero, until the recurred residual meets `goal` in each column."""
        update, direction = torch.zeros_like(residual), torch.zeros_like(residual)
        alignment = torch.ones_like(goal)
        active = self.group.norm(residual) > goal
        steps = 0
        while steps < most_steps and active.any():
            preconditioned = self._precondition(residual)
            previous, alignment = alignment, self.group.sum(residual * preconditioned)
            direction = torch.where(active, preconditioned + alignment / previous * direction, 0)
            image = self._apply(direction)
            curvature = self.group.sum(direction * image)
            active &= curvature > 0  # Rounding can make the matrix indefinite.
            length = torch.where(active, alignment / curvature, 0)
            update, residual = update + length * direction, residual - length * image
            active &= self.group.norm(residual) > goal
            steps += 1
        return update, steps

    def _measure(self, targets: Tensor, coefficients: Tensor, steps: int) -> Solution:
        return self._judge(targets, coefficients, self._apply(coefficients), steps)

    def _judge(self, targets: Tensor, coefficients: Tensor, image: Tensor, steps: int) -> Solution:
        # A float32 product can agree with itself and still be off, so its error counts too.
        rounding = self.operator.rounding_error(coefficients, image - self.shift * coefficients)
        residual = self._relative(torch.cat([targets - image, rounding]), targets)
        return Solution(coefficients, image, residual, residual <= self.tolerance, steps)
