"""Ridge regression within the span of M centres, at a cost that is linear in n.

With F the rows' features over their noise's standard deviation and z the targets over the same,
the weights solve (I + F.T F) w = F.T z.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.errors import InputError
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.basis import Centres, inverse_factor
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.solvers.base import UNFACTORABLE, Solution, Solver
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.ridge.solvers.recycling import RecycledSubspace, extended
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.sampling import pick_evenly
from mf_scale.runtime.shrinking import if_it_fits
from mf_scale.storage.archive import Tree

_SAMPLE_PER_CENTRE, _LEAST_SAMPLE = 8, 2**16  # Rows behind an estimated factor.


class Nystrom(Solver):
    """One M x M factorisation, then one thin product per solve.

    Given the number of centres, `storage` names the dtype to keep F in. With None, the product
    goes through the operator's backend instead. With `recycles`, targets must keep one shape, and
    those that a mix of earlier ones matches to the tolerance take no product.
    """

    def __init__(
        self,
        tolerance: float,
        seed: int = 0,
        *,
        centres: Centres,
        storage: Callable[[int], torch.dtype | None] = lambda centres: None,
        recycles: bool = False,
    ) -> None:
        super().__init__(tolerance, seed)
        self._centres, self._storage, self._recycles = centres, storage, recycles

    @property
    def support(self) -> Pairs:
        return self._basis.centres

    def _factor(self) -> None:
        self._basis = self._choose_basis(self._centres)
        self.has_enough_centres = self._basis.suffices
        self.stored_dtype: torch.dtype | None = None
        self._stored: StoredMatrix | None = None
        self._targets: RecycledSubspace | None = None
        self._halfways: RecycledSubspace | None = None
        gram = self._gram()
        self._leading_gram = gram[:MOST_CENTRES, :MOST_CENTRES].clone()
        gram.diagonal().add_(1)
        lower, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise InputError(UNFACTORABLE)
        self._inverse_root = self.group.agreed(inverse_factor(lower))
        # Cholesky's error follows the condition of the matrix scaled to a unit diagonal.
        condition = gram.diagonal() @ self._inverse_root.square().sum(1)
        self._residual_bound = float(condition) * torch.finfo(torch.float64).eps

    def _gram(self) -> Tensor:
        pairs, keep = self.operator.pairs, None
        if (dtype := self._storage(len(self._basis))) is not None:
            shape = len(self.operator), len(self._basis)
            keep = if_it_fits(lambda: large_empty(shape, dtype, pairs.points.device))
        if keep is not None:
            self._stored, self.stored_dtype = StoredMatrix(keep.T), dtype
        return self._basis.gram(pairs, 1 / self.shift, self.group, keep)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        residual = self._residual_bound
        if self._targets is not None and self._halfways is not None:
            mix = self._targets.nearest(targets, self.group)
            mixed = self._targets.at(mix)
            missed = residual + self.group.relative(targets - mixed, targets)
            if missed <= self.tolerance:
                halfway = self._halfways.at(mix)
                return replace(self._solution(mixed, halfway, halfway, missed, True), mix=mix)
        halfway = self._inverse_root.T @ self._project(targets)
        if self._recycles:
            self._targets, self._halfways = (
                extended(self._targets, targets),
                extended(self._halfways, halfway),
            )
        return self._solution(targets, halfway, halfway, residual, residual <= self.tolerance)

    def uncertainty(self) -> Uncertainty:
        return Uncertainty.of(self._basis.leading(MOST_CENTRES), self._leading_gram)

    def _project(self, targets: Tensor) -> Tensor:
        """F.T z."""
        if self._stored is not None:
            self.operator.products += 1
            return self.group.total(self._stored(targets * self.shift.rsqrt()))
        sums = self.operator.at(self.support, targets / self.shift)
        return self.group.total(self._basis.whitening.T @ sums)  # Other ranks may have stored F.

    def _coefficients(self, halfway: Tensor) -> Tensor:
        return self._basis.whitening @ (self._inverse_root @ halfway)

    def _solution(
        self,
        targets: Tensor,
        projected: Tensor,
        halfway: Tensor,
        residual: float,
        converged: bool,
        steps: int = 0,
    ) -> Solution:
        """`projected` and `halfway` are the two sides of the system, scaled by `_inverse_root`."""
        misfit = self.group.sum(targets.square() / self.shift) - (projected * halfway).sum(0)
        count = self.group.sum(torch.ones_like(self.shift))
        amplitude = (misfit.clamp_min(0) / count).sqrt()
        return Solution(self._coefficients(halfway), amplitude, residual, converged, steps)


class IterativeNystrom(Nystrom):
    """The same regression by conjugate gradients over lazy products.

    The factor is only the preconditioner, so a sample of rows is enough to estimate it. Falkon's is
    the case where that sample is the centres.
    """

    def _factor(self) -> None:
        super()._factor()
        operator = self.operator
        self._evaluator = Evaluator(operator.kernel, self.support, operator.backend, operator.dtype)
        # Scaled by the factor on both sides, the residual measures the error in the fitted values.
        # Ranks share its unknowns out, since copies would drift apart and stop at other steps.
        self._unknowns = RowPartition(self.group.ranks, len(self._basis))
        self._krylov = Krylov(self._scaled_system, lambda residual: residual, self._unknowns)
        self._drift = self._rounding_bound()

    def _gram(self) -> Tensor:
        pairs = self.operator.everyone
        classes, centres = pairs.classes.numpy(force=True), self._basis.rows.numpy(force=True)
        most = max(_SAMPLE_PER_CENTRE * len(centres), _LEAST_SAMPLE)
        # Centres tend to be outliers, so each stands for itself alone.
        others = np.setdiff1d(pick_evenly(classes, most, self.seed), centres)
        sampled, everyone = np.bincount(classes[others]), np.bincount(np.delete(classes, centres))
        stands_for = np.r_[
            np.ones(len(centres)), everyone[classes[others]] / sampled[classes[others]]
        ]
        rows = torch.as_tensor(np.r_[centres, others], device=pairs.points.device)
        shifts = self.group.collect(self.shift, rows)
        precisions = shifts.new_tensor(stands_for)[:, None] / shifts
        own = self.group.ranks.part_of(len(rows))
        return self._basis.gram(pairs.take(rows[own]), precisions[own], self.group)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        goal, projected = max(self.tolerance, slack), self._inverse_root.T @ self._project(targets)
        found = self._krylov.solve(projected[self._unknowns.own], goal, self._drift)
        halfway, image = map(self._unknowns.whole, (found.unknowns, found.image))
        # This form of the misfit is off only by the square of the residual.
        corrected = 2 * projected - image
        return self._solution(
            targets, corrected, halfway, found.residual, found.residual <= goal, found.steps
        )

    def uncertainty(self) -> Uncertainty:
        basis = self._basis.leading(MOST_CENTRES)
        return Uncertainty.of(basis, basis.gram(self.operator.pairs, 1 / self.shift, self.group))

    def to_tree(self) -> Tree:
        return {"krylov": self._krylov.to_tree()}

    def restore(self, tree: Tree) -> None:
        self._krylov.restore(tree["krylov"], self.shift.device)

    def _scaled_system(self, own: Tensor) -> Tensor:
        self.operator.products += 1
        halfway = self._unknowns.whole(own)
        fitted = self._evaluator.at(self.operator.pairs, self._coefficients(halfway))
        image = self._inverse_root.T @ (self._inverse_root @ halfway + self._project(fitted))
        return image[self._unknowns.own]
