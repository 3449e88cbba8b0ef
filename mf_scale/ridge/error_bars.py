"""The predictive standard deviation of a ridge regression, matched to its leave-one-out errors."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import BACKENDS
from mf_scale.kernels.stationary import Radial
from mf_scale.ridge.basis import Centres, inverse_factor, jittered_cholesky
from mf_scale.ridge.left_out import Errors, left_out_exactly, left_out_on_centres, left_out_rows
from mf_scale.ridge.operator import KernelOperator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.patches import Correction
from mf_scale.ridge.solvers.base import RidgeSystem
from mf_scale.ridge.solvers.direct import Direct
from mf_scale.ridge.solvers.nystrom import Nystrom
from mf_scale.ridge.spread import Spread
from mf_scale.ridge.tails import Tails, amplitudes_of
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.storage.records import stored

# With more rows, the error bars of an exact fit are those of a Nystrom fit.
_MOST_EXACT, _CENTRES = 8192, Centres(512, 4096)
_FEWEST_FOR_SPREAD, _MOST_SPREADS = 100, 16  # In rows, and in targets.
_STIFF = 0.1  # A mean leverage.


class LeftOut(NamedTuple):
    """For s `rows`, the (s, c) targets less their predictions from all other rows."""

    rows: Tensor
    errors: Tensor


@stored(type="computed")
@dataclass(frozen=True, eq=False)
class ErrorBars:
    """`amplitudes` are each target's left-out errors, over those that the kernel and `noise` imply.

    With `spreads`, each target has a further factor that follows its noise, and then `tails`.
    Where the fit knows nothing, a bar is at least `far`, which is each target's own deviation.
    """

    uncertainty: Uncertainty
    noise: float
    amplitudes: Tensor
    spreads: tuple[Spread, ...] = ()
    tails: Tails | None = None
    far: Tensor | None = None

    def calibrated(self, deviations: Tensor, points: Tensor, fitted: Tensor) -> Tensor:
        """(m, c) standard deviations of new targets, from those `at` the points.

        The `fitted` values are without their intercepts.
        """
        widths = deviations[:, None] * self.amplitudes
        if own := [spread(points, fitted[:, k]) for k, spread in enumerate(self.spreads)]:
            widths = widths * torch.stack(own, dim=1)
        widths = self.tails(widths) if self.tails else widths
        if self.far is None:
            return widths
        unknown = (
            deviations * deviations - deviations.new_tensor(self.noise)
        ) / self.uncertainty.kernel.variance
        return widths.maximum(self.far * unknown[:, None])

    def at(self, queries: Pairs) -> Tensor:
        """(m,) standard deviations of a new target, at amplitude 1."""
        return self.uncertainty.at(queries).square_().add_(self.noise).sqrt_()

    def ready(
        self, kernel: PairKernel, support: Pairs, coefficients: Tensor, memory: Any
    ) -> "ErrorBars":
        """On the device of the fit that the arguments describe."""
        return moved_to(self, coefficients.device)


@stored(type="deferred")
@dataclass(frozen=True, eq=False)
class DeferredBars:
    """An exact fit keeps all its rows, so its error bars can wait until they are asked for."""

    ridge: float
    weights: Tensor | None
    seed: int
    specimens: Tensor | None = None
    follows_noise: bool = False
    _found: list[ErrorBars] = field(default_factory=list, init=False)

    def ready(
        self, kernel: PairKernel, support: Pairs, coefficients: Tensor, memory: Any
    ) -> ErrorBars:
        if not self._found:
            self._found.append(self.compute(kernel, support, coefficients, memory)[0])
        return self._found[0].ready(kernel, support, coefficients, memory)

    def compute(
        self, kernel: PairKernel, support: Pairs, coefficients: Tensor, memory: Any
    ) -> tuple[ErrorBars, LeftOut]:
        rows, budget = len(coefficients), Budget.parse(memory, coefficients.device)
        size = 24 * rows**2 if rows <= _MOST_EXACT else 56 * _CENTRES.most**2
        budget.require(size, f"The uncertainty of {rows:,} rows", "use solver='nystrom'")
        operator = KernelOperator(kernel, support, BACKENDS["torch"], torch.float64)
        weights = None if self.weights is None else self.weights.to(budget.device)
        system = RidgeSystem(operator, self.ridge, 1.0, self.seed, weights)
        targets = system.apply(coefficients)
        solver = Direct(system) if rows <= _MOST_EXACT else Nystrom(system, _CENTRES)
        if isinstance(solver, Nystrom):
            coefficients = solver.solve(targets).coefficients
        return error_bars(solver, targets, coefficients, self.specimens, self.follows_noise)


def error_bars(
    solver: Direct | Nystrom,
    targets: Tensor,
    coefficients: Tensor,
    specimens: Tensor | None = None,
    follows_noise: bool = False,
    correction: Correction | None = None,
) -> tuple[ErrorBars, LeftOut]:
    """`targets` are everyone's, and `coefficients` are the solver's fit to them.

    Rows with the same number in `specimens` are left out together. A `correction` is for the
    `left_out_rows`.
    """
    system = solver.system
    rows = left_out_rows(len(targets), specimens, system.seed).to(targets.device)
    specimens = None if specimens is None else specimens.to(targets.device)
    if isinstance(solver, Direct):
        explains = inverse_factor(solver.lower)
        found = left_out_exactly(explains, coefficients, system.noise, rows, specimens)
    else:
        found = left_out_on_centres(solver, targets, coefficients, rows, specimens)
        explains = _explained(solver)
    errors, widths = found.unseen, found.variances.sqrt()[:, None]
    if correction is not None:
        # Near its neighbours, a local fit would make up for a row's absence from the global one.
        doubts = correction.doubts[:, None]
        errors, widths = found.seen.lerp(errors, doubts**2) - correction.shifts, widths * doubts
    sizes, spreads = errors.abs(), tuple[Spread, ...]()
    alone = _one_of_each(specimens, rows)  # Twins would confirm each other's errors.
    if follows_noise and len(alone) >= _FEWEST_FOR_SPREAD and targets.shape[1] <= _MOST_SPREADS:
        sizes, widths = sizes[alone], widths[alone]
        fitted = (targets[rows] - _without_leaks(found))[alone]
        spreads, factors = _spreads(solver, rows[alone], fitted, sizes / widths)
        widths = widths * factors
    amplitudes = amplitudes_of(sizes / widths)
    tails = Tails.fit(widths * amplitudes, sizes) if spreads else None
    uncertainty = Uncertainty(system.operator.kernel, *solver.support, explains)
    noise = len(targets) * system.ridge + found.missed
    is_bounded = follows_noise and isinstance(system.operator.kernel.base, Radial)
    far = targets[rows].std(0, correction=0) if is_bounded else None
    return ErrorBars(uncertainty, noise, amplitudes, spreads, tails, far), LeftOut(rows, errors)


def _spreads(
    solver: Direct | Nystrom, rows: Tensor, fitted: Tensor, scores: Tensor
) -> tuple[tuple[Spread, ...], Tensor]:
    """One for each target, and the (s, c) factors of those rows, had they been left out."""
    points = solver.system.operator.source.take(rows).points
    # The anchors are saved, so they must be rows that the model holds anyway.
    anchors = points if isinstance(solver, Direct) else solver.support.points
    fit = partial(Spread.fit, anchors, points)
    spreads, factors = zip(*map(fit, fitted.T, scores.T), strict=True)
    return spreads, torch.stack(factors, dim=1)


def _without_leaks(found: Errors) -> Tensor:
    """The errors of fitted values that do not give the rows' own noise away.

    A flexible fit follows a row's own target. In a stiff one, like rows differ only by being left out.
    """
    unseen, seen = found[:2]
    is_stiff = ((unseen - seen) * unseen).sum(0) < _STIFF * unseen.square().sum(0)
    return seen.where(is_stiff, unseen)


def _one_of_each(specimens: Tensor | None, rows: Tensor) -> Tensor:
    """The places among the `rows` at which each specimen first comes."""
    numbers = rows.cpu() if specimens is None else specimens.cpu()[rows.cpu()]
    return rows.new_tensor(np.sort(np.unique(numbers.numpy(), return_index=True)[1]))


def _explained(solver: Nystrom) -> Tensor:
    """The whitening, times a root of the weights' prior covariance less their posterior one."""
    drop = (solver.inverse_root @ solver.inverse_root.T).neg_()
    drop.diagonal().add_(1)
    return solver.basis.whitening @ jittered_cholesky(drop)
