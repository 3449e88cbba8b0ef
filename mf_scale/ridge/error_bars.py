"""The predictive standard deviation of a ridge regression, matched to its leave-one-out errors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import BACKENDS
from mf_scale.ridge.basis import Centres, inverse_factor, jittered_cholesky, upper_product_
from mf_scale.ridge.operator import Evaluator, KernelOperator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.patches import Correction
from mf_scale.ridge.solvers.base import RidgeSystem
from mf_scale.ridge.solvers.direct import Direct
from mf_scale.ridge.solvers.nystrom import Nystrom
from mf_scale.ridge.spread import Spread
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored

_MOST_LEFT_OUT, _AT_ONCE, _HELD = 4096, 512, (0.935, 0.965)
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

    With `spreads`, each target has a further factor that follows its noise.
    """

    uncertainty: Uncertainty
    noise: float
    amplitudes: Tensor
    spreads: tuple[Spread, ...] = ()

    def calibrated(self, points: Tensor, fitted: Tensor) -> Tensor:
        """(m, c) standard deviations of new targets. The `fitted` values are without their intercepts."""
        return self.at(Pairs.of(points))[:, None] * self.factors(points, fitted)

    def factors(self, points: Tensor, fitted: Tensor) -> Tensor:
        own = [spread(points, fitted[:, k]) for k, spread in enumerate(self.spreads)]
        return self.amplitudes * torch.stack(own, dim=1) if own else self.amplitudes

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


def left_out_rows(count: int, seed: int) -> Tensor:
    return torch.from_numpy(pick_rows(count, _MOST_LEFT_OUT, seed))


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
    rows = left_out_rows(len(targets), system.seed).to(targets.device)
    if isinstance(solver, Direct):
        extra, explains = 0.0, inverse_factor(solver.lower)
        variances = torch.linalg.vector_norm(explains, dim=1)[rows] ** -2
        errors = coefficients[rows] * variances[:, None]
        for own in _twins(specimens, rows):
            covariance = torch.linalg.inv(explains[rows[own]] @ explains[rows[own]].T)
            errors[own], variances[own] = (
                covariance @ coefficients[rows[own]],
                covariance.diagonal(),
            )
    else:
        errors, variances, extra = _left_out_on_centres(
            solver, targets, coefficients, rows, specimens
        )
        explains = _explained(solver)
    unseen, deviations = targets[rows] - errors, variances.sqrt()
    if correction is not None:
        errors, deviations = errors - correction.shifts, deviations * correction.doubts
    scores = errors.abs() / deviations[:, None]
    spreads: tuple[Spread, ...] = ()
    alone = _one_of_each(specimens, rows)  # Twins would confirm each other's errors.
    if follows_noise and len(alone) >= _FEWEST_FOR_SPREAD and targets.shape[1] <= _MOST_SPREADS:
        sample, kernel = system.operator.source.take(rows[alone]), system.operator.kernel
        seen = Evaluator(kernel, solver.support, BACKENDS["torch"], torch.float64).at(
            sample, coefficients
        )
        points, fitted = sample.points, _without_leaks(seen, unseen[alone], targets[rows[alone]])
        # The anchors are saved, so they must be rows that the model holds anyway.
        anchors = points if isinstance(solver, Direct) else solver.support.points
        fit = partial(Spread.fit, anchors, points)
        spreads, factors = zip(*map(fit, fitted.T, scores[alone].T), strict=True)
        scores = scores[alone] / torch.stack(factors, dim=1)
    # With heavy tails, bars from the root mean square alone would hold far more than 95% of the errors.
    least, most = scores.quantile(scores.new_tensor(_HELD), dim=0) / 1.96
    amplitudes = scores.square().mean(0).sqrt().clamp(least, most)
    uncertainty = Uncertainty(system.operator.kernel, *solver.support, explains)
    bars = ErrorBars(uncertainty, len(targets) * system.ridge + extra, amplitudes, spreads)
    return bars, LeftOut(rows, errors)


def _left_out_on_centres(
    solver: Nystrom, targets: Tensor, coefficients: Tensor, rows: Tensor, specimens: Tensor | None
) -> tuple[Tensor, Tensor, float]:
    """The errors at those `rows`, their variances, and the mean variance that the centres miss."""
    system, basis = solver.system, solver.basis
    sample = system.operator.source.take(rows)
    noise = system.partition.collect(system.noise, rows)[:, 0]
    residuals, missed = targets[rows], basis.kernel.diagonal(sample)
    spread = noise.new_empty(len(rows), len(basis))
    for span in spans(len(rows), _AT_ONCE):
        block = basis.columns(sample.take(span))
        residuals[span] -= block @ coefficients
        features = upper_product_(block, basis.whitening)
        missed[span] = (missed[span] - features.square().sum(1)).clamp_min(0)
        spread[span] = upper_product_(features, solver.inverse_root)
    # One less the leverage. An iterative solver's factor is an estimate, so it may fall to zero.
    kept = (1 - torch.linalg.vector_norm(spread, dim=1).square() / noise).clamp_min(1e-9)
    errors = residuals / kept[:, None]
    for own in _twins(specimens, rows):
        roots = noise[own, None].sqrt()
        leverages, axes = torch.linalg.eigh((each := spread[own] / roots) @ each.T)
        gain = axes / (1 - leverages).clamp_min(1e-9) @ axes.T
        errors[own], kept[own] = roots * (gain @ (residuals[own] / roots)), 1 / gain.diagonal()
    # The fit takes what the centres miss for noise, and so errs even at the centres.
    extra = float(missed.mean())
    return errors, (noise + extra) / kept + missed, extra


def _twins(specimens: Tensor | None, rows: Tensor) -> Iterator[Tensor]:
    """For each specimen that has several of the `rows`, their places there."""
    if specimens is not None:
        numbers, order = specimens.to(rows.device)[rows].sort()
        counts = numbers.unique_consecutive(return_counts=True)[1]
        yield from (own for own in order.split(counts.tolist()) if len(own) > 1)


def _without_leaks(seen: Tensor, unseen: Tensor, targets: Tensor) -> Tensor:
    """Fitted values that do not give the rows' errors away, from fits with and without each row.

    A flexible fit follows a row's own target. In a stiff one, like rows differ only by being left out.
    """
    errors = targets - unseen
    is_stiff = ((seen - unseen) * errors).sum(0) < _STIFF * errors.square().sum(0)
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
