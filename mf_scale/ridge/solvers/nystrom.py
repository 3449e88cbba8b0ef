"""Ridge regression within the span of M centres, at a cost that is linear in n.

With F the rows' features over their noise's standard deviation and z the targets over the same,
the weights solve (I + F.T F) w = F.T z.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.errors import InputError
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.basis import JITTERS, Centres, inverse_factor
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.solvers.base import UNFACTORABLE, RidgeSystem, Solution, Solver
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.ridge.solvers.passes import Passes
from mf_scale.ridge.solvers.recycling import RecycledSubspace
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.shrinking import if_it_fits
from mf_scale.storage import Tree

# The rows that an estimated factor is computed from. That share costs about one pass, and saves more.
_SAMPLE_PER_CENTRE, _LEAST_SAMPLE, _ONE_IN = 16, 2**15, 128
_NEGLIGIBLE, _BLOCK = 0.01, 2**22


class Nystrom(Solver):
    """One M x M factorisation, then one thin product per solve.

    Args:
        storage: gives the dtype to keep F in, for a number of centres. If it gives None, F is not
            kept, and the operator's backend computes the product.
        recycles: skip the product when a mix of earlier targets matches the new ones. All targets
            must then have the same shape.

    Attributes:
        inverse_root: the upper triangular U for which U @ U.T is the inverse of I + F.T F.
    """

    def __init__(
        self,
        system: RidgeSystem,
        centres: Centres,
        storage: Callable[[int], torch.dtype | None] = lambda centres: None,
        recycles: bool = False,
    ) -> None:
        self.system, self._recycles = system, recycles
        self.basis = system.basis(centres, system.operator.dtype)
        self.stored_dtype: torch.dtype | None = None
        self._stored: StoredMatrix | None = None
        self._passes = Passes(system, self.basis)
        self._targets, self._halfways = RecycledSubspace(), RecycledSubspace()
        gram = self._gram(storage(len(self.basis)))
        self._leading_gram = gram[:MOST_CENTRES, :MOST_CENTRES].clone()
        gram.diagonal().add_(1)
        lower, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise InputError(UNFACTORABLE)
        self.inverse_root = system.partition.agreed(inverse_factor(lower))
        # Cholesky's error follows the condition of the matrix scaled to a unit diagonal.
        condition = gram.diagonal() @ self.inverse_root.square().sum(1)
        self._residual_bound = float(condition) * torch.finfo(torch.float64).eps

    @property
    def support(self) -> Pairs:
        return self.basis.centres

    def _gram(self, dtype: torch.dtype | None) -> Tensor:
        system, keep = self.system, None
        if dtype is not None:
            shape = len(system.operator), len(self.basis)
            keep = if_it_fits(lambda: large_empty(shape, dtype, system.noise.device))
        if keep is not None:
            self._stored, self.stored_dtype = StoredMatrix(keep.T), dtype
        return self.basis.gram(system.operator, system.precisions, system.partition, keep)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        system, residual = self.system, self._residual_bound
        if self._targets:
            mix = self._targets.nearest(targets, system.partition)
            mixed = self._targets.at(mix)
            missed = residual + system.partition.relative(targets - mixed, targets)
            if missed <= system.tolerance:
                halfway = self._halfways.at(mix)
                amplitude = self._amplitude(self._squares(mixed), halfway, halfway, halfway)
                return Solution(self._coefficients(halfway), amplitude, missed, True, mix=mix)
        halfway = self.inverse_root.T @ self._project(targets)
        if self._recycles:
            self._targets.extend(targets)
            self._halfways.extend(halfway)
        amplitude = self._amplitude(self._squares(targets), halfway, halfway, halfway)
        return Solution(
            self._coefficients(halfway), amplitude, residual, residual <= system.tolerance
        )

    def uncertainty(self) -> Uncertainty:
        return Uncertainty.of(self.basis.leading(MOST_CENTRES), self._leading_gram)

    def _project(self, targets: Tensor) -> Tensor:
        """F.T z. Both routes exchange the same sum, because ranks may differ in what they store."""
        system = self.system
        if self._stored is None:
            return self._passes(targets=targets)
        system.operator.products += 1
        return system.partition.total(self._stored(targets * system.precisions.sqrt()))

    def _coefficients(self, halfway: Tensor) -> Tensor:
        return self.basis.whitening @ (self.inverse_root @ halfway)

    def _squares(self, targets: Tensor) -> Tensor:
        """z.T z, for each column."""
        blocks = zip(targets.split(_BLOCK), self.system.precisions.split(_BLOCK), strict=True)
        sums = torch.stack([(precisions * own.square()).sum(0) for own, precisions in blocks])
        return self.system.partition.sum(sums)

    def _amplitude(self, squares: Tensor, side: Tensor, halfway: Tensor, image: Tensor) -> Tensor:
        """From the objective at `halfway`, which is off only by the square of the residual.

        The system is scaled by `inverse_root`. `side` is its right-hand one, and `image` its left.
        """
        misfit = squares - ((2 * side - image) * halfway).sum(0)
        return (misfit.clamp_min(0) / self.system.count).sqrt()


class IterativeNystrom(Nystrom):
    """The same regression by conjugate gradients over lazy products.

    The factor is only the preconditioner, so a sample of rows is enough to estimate it. Falkon's is
    the case where that sample is the centres. The first solve starts from the fit to the sample.

    Attributes:
        sample, precisions: this rank's rows of that sample, and the weight that each one gets.
    """

    is_iterative = True

    def __init__(self, system: RidgeSystem, *arguments: Any) -> None:
        super().__init__(system, *arguments)
        # Each rank holds part of the unknowns. Whole copies would drift apart through rounding.
        self._unknowns = RowPartition(system.partition.ranks, len(self.basis))
        # A method would refer back to this solver, and so keep the rows after it is dropped.
        apply = partial(_scaled_system, self._passes, self.inverse_root, self._unknowns)
        self._krylov = Krylov(apply, lambda residual: residual, self._unknowns)
        self._drift = system.rounding_bound()

    def _gram(self, dtype: torch.dtype | None) -> Tensor:
        system, device = self.system, self.basis.rows.device
        source, kernel = system.operator.source, self.basis.kernel
        centres = self.basis.rows.numpy(force=True)
        most = max(_SAMPLE_PER_CENTRE * len(centres), _LEAST_SAMPLE, system.count // _ONE_IN)
        # Pivoting favours outliers, so centres get weight 1. Other sampled rows are weighted up to
        # their class's size.
        others = np.setdiff1d(kernel.pick_evenly(source, most, system.seed), centres)
        count, classes = partial(torch.bincount, minlength=kernel.classes), source.classes[others]
        rest = sum(map(count, source.classes.split(_BLOCK))) - count(self.support.classes)
        shares = (rest.double() / count(classes).clamp_min(1))[classes]
        weights = np.r_[np.ones(len(centres)), shares.numpy(force=True)]
        rows = np.r_[centres, others] - system.partition.own.start
        is_own = (rows >= 0) & (rows < len(system.operator))
        rows, weights = rows[is_own], weights[is_own]
        if system.weights is not None:  # To miss a heavy row, or to weigh it up, would show.
            heavy = np.flatnonzero((system.weights > system.count / most).numpy(force=True))
            is_light = ~np.isin(rows, heavy)
            rows, weights = (
                np.r_[heavy, rows[is_light]],
                np.r_[np.ones(len(heavy)), weights[is_light]],
            )
        self.sample, factors = (torch.as_tensor(each, device=device) for each in (rows, weights))
        self.precisions = system.precisions[self.sample] * factors[:, None]
        gram = self.basis.gram(system.operator.take(self.sample), self.precisions, system.partition)
        whitening, penalty = self.basis.whitening, self._passes.penalty
        return gram.addmm_(whitening.T, whitening, alpha=penalty)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        root, own, squares = self.inverse_root, self._unknowns.own, self._squares(targets)
        if self._krylov.has_start:
            side = root.T @ self._passes(targets=targets)
        else:
            halfway = root.T @ self._passes.on(self.sample, self.precisions, targets[self.sample])
            fitted, projected = self._passes(root @ halfway, targets).chunk(2, dim=1)
            side, image = root.T @ projected, root.T @ (root @ halfway + fitted)
            self._krylov.start_from(halfway[own], image[own])
        goal, steps = max(self.system.tolerance, slack), 0
        aim = math.inf if self.system.stops_at_noise else goal
        while True:
            found = self._krylov.solve(side[own], aim, self._drift)
            halfway, image = map(self._unknowns.whole, (found.unknowns, found.image))
            amplitude, steps = self._amplitude(squares, side, halfway, image), steps + found.steps
            # A better fit leaves less noise, so the aim can fall.
            last, aim = aim, max(goal, self._negligible(amplitude, side))
            has_failed = not found.residual <= last  # It has stalled, or is NaN.
            if found.residual <= aim or has_failed:
                result = self._coefficients(halfway), amplitude, found.residual
                return Solution(*result, found.residual <= aim, steps)

    def imbalance(self, weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled residual at those weights, and the amplitude there."""
        fitted, projected = self._passes(weights, targets).chunk(2, dim=1)
        amplitude = self._amplitude(self._squares(targets), projected, weights, weights + fitted)
        return self.inverse_root.T @ (projected - fitted - weights), amplitude

    def rounding_share(self, solution: Solution) -> float:
        """How much of the misfit is the penalty that float32 puts on large coefficients."""
        diagonal = float(self.basis.kernel.diagonal(self.basis.centres).max())
        penalty = self._passes.penalty + JITTERS[self.system.operator.dtype] * diagonal
        ratios = solution.coefficients.norm(dim=0) / solution.amplitude.clamp_min(1e-300)
        return penalty * float(self.system.partition.agreed(ratios.max())) ** 2 / self.system.count

    def start_from(self, halfway: Tensor) -> None:
        """Begin the next solve at the weights inverse_root @ halfway."""
        self._krylov.start_from(halfway[self._unknowns.own])

    def snapshot(self) -> Tree:
        return {"krylov": self._krylov.snapshot()}

    def restore(self, snapshot: Tree) -> None:
        self._krylov.restore(snapshot["krylov"], self.system.noise.device)

    def _negligible(self, amplitude: Tensor, side: Tensor) -> float:
        """The relative residual that adds a small share to the variance which noise gives the fit."""
        if not self.system.stops_at_noise:
            return 0.0
        freedom = (len(self.basis) - self.inverse_root.square().sum()).clamp_min(0)
        errors = amplitude * (_NEGLIGIBLE * freedom).sqrt() / side.norm(dim=0).clamp_min(1e-300)
        return float(self.system.partition.agreed(errors.min()))


def _scaled_system(passes: Passes, root: Tensor, unknowns: RowPartition, own: Tensor) -> Tensor:
    """The factor scales both sides, so the residual measures the error in the fitted values."""
    weights = root @ unknowns.whole(own)
    return (root.T @ (weights + passes(weights)))[unknowns.own]
