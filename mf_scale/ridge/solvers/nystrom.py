"""Ridge regression within the span of M centres, at a cost that is linear in n.

With F the rows' features over their noise's standard deviation and z the targets over the same,
the weights solve (I + F.T F) w = F.T z.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.errors import InputError
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.basis import Centres, inverse_factor
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.solvers.base import UNFACTORABLE, RidgeSystem, Solution, Solver
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.ridge.solvers.recycling import RecycledSubspace
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.sampling import pick_evenly
from mf_scale.runtime.shrinking import if_it_fits
from mf_scale.storage import Tree

_SAMPLE_PER_CENTRE, _LEAST_SAMPLE = 16, 2**15  # Rows that an estimated factor is computed from.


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
        system, pairs, keep = self.system, self.system.operator.pairs, None
        if dtype is not None:
            shape = len(system.operator), len(self.basis)
            keep = if_it_fits(lambda: large_empty(shape, dtype, pairs.points.device))
        if keep is not None:
            self._stored, self.stored_dtype = StoredMatrix(keep.T), dtype
        return self.basis.gram(pairs, 1 / system.noise, system.partition, keep)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        system, residual = self.system, self._residual_bound
        if self._targets:
            mix = self._targets.nearest(targets, system.partition)
            mixed = self._targets.at(mix)
            missed = residual + system.partition.relative(targets - mixed, targets)
            if missed <= system.tolerance:
                halfway = self._halfways.at(mix)
                return Solution(*self._unpack(mixed, halfway, halfway), missed, True, mix=mix)
        halfway = self.inverse_root.T @ self.project(targets)
        if self._recycles:
            self._targets.extend(targets)
            self._halfways.extend(halfway)
        converged = residual <= system.tolerance
        return Solution(*self._unpack(targets, halfway, halfway), residual, converged)

    def uncertainty(self) -> Uncertainty:
        return Uncertainty.of(self.basis.leading(MOST_CENTRES), self._leading_gram)

    def project(self, targets: Tensor) -> Tensor:
        """F.T z. Both routes exchange the same sum, because ranks may differ in what they store."""
        system = self.system
        if self._stored is not None:
            system.operator.products += 1
            return system.partition.total(self._stored(targets * system.noise.rsqrt()))
        sums = system.operator.at(self.support, targets / system.noise)
        return system.partition.total(self.basis.whitening.T @ sums)

    def _coefficients(self, halfway: Tensor) -> Tensor:
        return self.basis.whitening @ (self.inverse_root @ halfway)

    def _unpack(self, targets: Tensor, projected: Tensor, halfway: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and amplitude, from the system's two sides scaled by `inverse_root`."""
        partition, noise = self.system.partition, self.system.noise
        misfit = partition.sum(targets.square() / noise) - (projected * halfway).sum(0)
        amplitude = (misfit.clamp_min(0) / partition.sum(torch.ones_like(noise))).sqrt()
        return self._coefficients(halfway), amplitude


class IterativeNystrom(Nystrom):
    """The same regression by conjugate gradients over lazy products.

    The factor is only the preconditioner, so a sample of rows is enough to estimate it. Falkon's is
    the case where that sample is the centres.

    Attributes:
        sample, precisions: this rank's rows of that sample, and the weight that each one gets.
    """

    is_iterative = True

    def __init__(self, system: RidgeSystem, *arguments: Any) -> None:
        super().__init__(system, *arguments)
        operator = system.operator
        self._evaluator = Evaluator(operator.kernel, self.support, operator.backend, operator.dtype)
        # Each rank holds part of the unknowns. Whole copies would drift apart through rounding.
        self._unknowns = RowPartition(system.partition.ranks, len(self.basis))
        self._krylov = Krylov(self._scaled_system, lambda residual: residual, self._unknowns)
        self._drift = system.rounding_bound()

    def _gram(self, dtype: torch.dtype | None) -> Tensor:
        system, pairs = self.system, self.system.operator.everyone
        classes, centres = pairs.classes.numpy(force=True), self.basis.rows.numpy(force=True)
        most = max(_SAMPLE_PER_CENTRE * len(centres), _LEAST_SAMPLE)
        # Pivoting favours outliers, so centres get weight 1. Other sampled rows are weighted up to
        # their class's size.
        others = np.setdiff1d(pick_evenly(classes, most, system.seed), centres)
        sampled, everyone = np.bincount(classes[others]), np.bincount(np.delete(classes, centres))
        weights = np.r_[np.ones(len(centres)), everyone[classes[others]] / sampled[classes[others]]]
        rows = np.r_[centres, others] - system.partition.own.start
        is_own = (rows >= 0) & (rows < len(system.operator))
        self.sample = torch.as_tensor(rows[is_own], device=pairs.points.device)
        self.precisions = pairs.points.new_tensor(weights[is_own, None]) / system.noise[self.sample]
        sample = system.operator.pairs.take(self.sample)
        return self.basis.gram(sample, self.precisions, system.partition)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        goal = max(self.system.tolerance, slack)
        projected = self.inverse_root.T @ self.project(targets)
        found = self._krylov.solve(projected[self._unknowns.own], goal, self._drift)
        halfway, image = map(self._unknowns.whole, (found.unknowns, found.image))
        # With this correction, the amplitude is off only by the square of the residual.
        result = self._unpack(targets, 2 * projected - image, halfway)
        return Solution(*result, found.residual, found.residual <= goal, found.steps)

    def fitted(self, coefficients: Tensor) -> Tensor:
        """The function's values at this rank's rows."""
        self.system.operator.products += 1
        return self._evaluator.at(self.system.operator.pairs, coefficients)

    def start_from(self, halfway: Tensor) -> None:
        """Begin the next solve at the weights inverse_root @ halfway."""
        self._krylov.start_from(halfway[self._unknowns.own])

    def snapshot(self) -> Tree:
        return {"krylov": self._krylov.snapshot()}

    def restore(self, snapshot: Tree) -> None:
        self._krylov.restore(snapshot["krylov"], self.system.noise.device)

    def _scaled_system(self, own: Tensor) -> Tensor:
        """The factor scales both sides, so the residual measures the error in the fitted values."""
        halfway = self._unknowns.whole(own)
        fitted = self.fitted(self._coefficients(halfway))
        image = self.inverse_root.T @ (self.inverse_root @ halfway + self.project(fitted))
        return image[self._unknowns.own]
