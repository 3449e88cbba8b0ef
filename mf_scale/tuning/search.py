"""Maximising the marginal likelihood over one view's lengthscales and the ridge."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.views.base import ScaledView, View
from mf_scale.kernels.base import Linear
from mf_scale.kernels.stationary import Matern
from mf_scale.model.spec import Hyperparameters, ModelSpec
from mf_scale.ridge.likelihood import left_out_errors, log_likelihood
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.tuning.lbfgs import descend
from mf_scale.tuning.options import ModelOptions

CLEARLY_BETTER = 0.9  # A ratio of two left-out errors.
_RIDGE_FLOOR = 1e-6
_FIRST_NOISE, _MOST_NOISE = 0.02, 20.0  # n * ridge, over the kernel's mean diagonal.
_FIRST_SCALE, _SCALES = 2.0, (1 / 16, 32.0)  # In median distances.
GROUP_DEVIATION = 1.5  # Of the Gaussian prior on the log of a group's own factor.
_GROUP_REACH = 4.0  # In those deviations.
_EVALUATIONS = 20
_WORTH_A_STEP = 0.1  # In log likelihood.
_ROWS_PER_GROUP, _FOLDS = 10, 4
GRID = 16  # The result is rounded to sixteenths, so rounding in the data cannot move it.
# In log likelihood per row. Moments and Matern kernels extrapolate best, so others must win clearly.
_BONUS = 0.03


@dataclass(frozen=True, eq=False)
class Search:
    """One setting on its way to the likeliest.

    Attributes:
        sample, weights: unscaled coordinates of some of the batch's `count` rows, and their weights.
        position: [log(ridge / floor), log scale, each group's log factor in prior deviations].
        bounds: (2, k) the least and the most of each of those.
        diagonal: the kernel's mean diagonal at the start, which is the unit of the ridge.
    """

    scaled: ScaledView
    options: ModelOptions
    sample: Pairs
    weights: Tensor
    actions: int
    count: float
    position: np.ndarray
    bounds: np.ndarray
    diagonal: float = 1.0
    score: float = -math.inf

    @classmethod
    def start(
        cls,
        scaled: ScaledView,
        options: ModelOptions,
        sample: Pairs,
        weights: Tensor,
        actions: int = 1,
        count: float = 1,
    ) -> "Search":
        tunes_scale = options.outer.lengthscale is None and not isinstance(options.outer, Linear)
        groups = int(scaled.groups.max()) + 1
        if groups == 1 or not options.is_centred or not tunes_scale:
            groups = 0
        first, most = np.log(np.array([_FIRST_NOISE, _MOST_NOISE]) / (count * _RIDGE_FLOOR)).clip(0)
        position = np.r_[first, math.log(_FIRST_SCALE) * tunes_scale, np.zeros(groups)]
        bounds = [
            (0, most) if options.ridge is None else (first, first),
            np.log(_SCALES) if tunes_scale else (0, 0),
            *[(-_GROUP_REACH, _GROUP_REACH)] * groups,
        ]
        search = cls(scaled, options, sample, weights, actions, count, position, np.array(bounds).T)
        kernel, pairs, _ = search._process
        return replace(search, diagonal=float(kernel.diagonal(pairs).mean()) or 1.0)

    @property
    def view(self) -> View:
        return self.scaled.view

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        options, scaled, (log_ridge, log_scale) = self.options, self.scaled, self.position[:2]
        outer = options.outer
        if outer.lengthscale is None:
            lengthscales = scaled.lengthscales * math.exp(log_scale)
            if len(self.position) > 2:
                factors = lengthscales.new_tensor(self.position[2:])
                lengthscales = lengthscales * (GROUP_DEVIATION * factors).exp()[scaled.groups]
            is_shared = (lengthscales == lengthscales[0]).all()
            outer = outer.with_lengthscale(lengthscales[: 1 if is_shared else None].tolist())
        spec = ModelSpec(
            self.view, outer, self.actions, options.is_centred, loadings=options.loadings
        )
        ridge = options.ridge or _RIDGE_FLOOR * math.exp(log_ridge) * self.diagonal
        return Hyperparameters(spec, ridge)

    @property
    def may_overfit(self) -> bool:
        """Whether it tunes so many lengthscales that its score flatters it."""
        return self._crowding > 1 and len(self.weights) >= 2 * _FOLDS

    def maximised(self, targets: Tensor, rows: Tensor | slice = slice(None)) -> "Search":
        """Moved toward the likeliest position for the `targets` of those rows of the sample."""
        part = replace(self, sample=self.sample.take(rows), weights=self.weights[rows])
        count = targets.numel()  # With a cost per number, the first step has a sensible length.

        def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = replace(part, position=position)._cost(targets)
            return value / count, gradient / count

        limits = {"maxfun": _EVALUATIONS, "ftol": _WORTH_A_STEP / count}
        found = descend(cost, self.position, self.bounds.T, **limits)
        position = np.clip(np.round(found.x * GRID) / GRID, *self.bounds)
        return replace(self, position=position, score=-float(found.fun) * count)

    def with_ridge_times(self, factor: float) -> "Search":
        """As far as the ridge may rise."""
        log_ridge = min(self.position[0] + math.log(factor), self.bounds[1, 0])
        return replace(self, position=np.r_[log_ridge, self.position[1:]])

    def restarted(self, scaled: ScaledView) -> "Search":
        return self.start(scaled, self.options, self.sample, self.weights, self.actions, self.count)

    def left_out_errors(self, targets: Tensor) -> Tensor:
        return left_out_errors(*self._process, targets)

    def left_out_error(self, targets: Tensor, rows: Tensor | slice = slice(None)) -> float:
        """The mean squared error in predicting each of those rows from all others."""
        return float((self.left_out_errors(targets).square().mean(1) * self.weights)[rows].mean())

    def validated_error(self, targets: Tensor) -> float:
        """The same, but each row is also left out of the tuning if that could matter."""
        if not self.may_overfit:
            return self.left_out_error(targets)
        errors, folds = [], torch.arange(len(targets), device=targets.device) % _FOLDS
        for fold in range(_FOLDS):
            fresh, rest = self.restarted(self.scaled), targets[folds != fold]
            tuned = fresh.maximised(rest, folds != fold) if rest.any(0).all() else fresh
            errors.append(tuned.left_out_error(targets, folds == fold))
        return float(np.mean(errors))

    @property
    def _crowding(self) -> float:
        return crowding(len(self.position) - 2, len(self.weights))

    def _cost(self, targets: Tensor) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient."""
        found = log_likelihood(*self._process, targets)
        factors, by_group = self.position[2:], np.zeros(0)
        if len(factors):
            groups = self.scaled.groups.numpy(force=True)
            by_column = found.by_column.numpy(force=True)
            by_group = GROUP_DEVIATION * np.bincount(groups, by_column) - self._crowding * factors
        gradient = np.r_[found.by_noise, found.by_scale, by_group]
        return self._crowding * np.square(factors).sum() / 2 - found.value, -gradient

    @property
    def _process(self) -> tuple[PairKernel, Pairs, Tensor]:
        spec, ridge = self.hyperparameters
        pairs = Pairs(spec.points(self.sample.points), self.sample.classes)
        # n * ridge is the noise variance, which a sample shares with the whole batch.
        noise = (self.count * ridge / self.weights).clamp_min(1e-9 * self.diagonal)
        return spec.kernel, pairs, noise


def crowding(lengthscales: int, rows: int) -> float:
    """How much the prior is tightened, because few rows must set many lengthscales."""
    return max(_ROWS_PER_GROUP * lengthscales / rows, 1)


def likeliest(searches: list[Search], targets: Tensor) -> Search:
    """Of searches that have been maximised on these targets."""

    def merit(search: Search) -> float:
        virtues = search.view.uses_moments, isinstance(search.options.outer, Matern)
        return search.score + _BONUS * targets.numel() * sum(virtues)

    return max(searches, key=merit)


def best_validated(searches: list[Search], targets: Tensor) -> Search:
    """The first of these tuned searches, unless another predicts clearly better.

    Each also has a rival with tied lengthscales.
    """
    rivals = [
        each.restarted(each.scaled.tied(each.scaled.groups >= 0)).maximised(targets)
        for each in searches
        if each.may_overfit
    ]
    errors = [each.validated_error(targets) for each in (*searches, *rivals)]
    errors[0] *= CLEARLY_BETTER
    return [*searches, *rivals][int(np.argmin(errors))]


def standardised(targets: Tensor, is_centred: bool) -> Tensor:
    """(n, c) the targets that vary, each with a mean square of one. Any setting fits a constant."""
    targets = targets.reshape(len(targets), -1)
    centred = targets - targets.mean(0) if is_centred else targets
    sizes = centred.abs().amax(0)
    scaled = (centred / sizes)[:, sizes > 1e-14 * targets.abs().amax(0)]
    return scaled / scaled.square().mean(0).sqrt()
