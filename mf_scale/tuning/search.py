"""Maximising the marginal likelihood over one view's lengthscales and the ridge."""

import math
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.views.base import ScaledView
from mf_scale.kernels.base import Linear
from mf_scale.model.spec import Hyperparameters, ModelSpec
from mf_scale.ridge.likelihood import left_out_errors, log_likelihood
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.tuning.lbfgs import descend
from mf_scale.tuning.options import ModelOptions

_RIDGE_FLOOR = 1e-6
_FIRST_NOISE, _MOST_NOISE = 0.02, 20.0  # n * ridge, over the kernel's mean diagonal.
_FIRST_SCALE, _SCALES = 2.0, (1 / 16, 32.0)  # In median distances.
_GROUP_DEVIATION = 1.5  # Of the Gaussian prior on the log of a group's own factor.
_GROUP_REACH = 4.0  # In those deviations.
_EVALUATIONS = 15
_WORTH_A_STEP = 0.1  # In log likelihood.
_ROWS_PER_GROUP, _FOLDS = 10, 4
_GRID = 16  # The result is rounded to sixteenths, so rounding in the data cannot move it.


class Search:
    """It keeps its position between calls, so each new set of targets starts from the last optimum.

    The position is [log(ridge / floor), log scale, each group's log factor in prior deviations].
    """

    def __init__(
        self,
        scaled: ScaledView,
        options: ModelOptions,
        sample: Pairs,
        actions: int,
        count: float,
        weights: Tensor | None = None,
    ) -> None:
        """`sample` holds unscaled coordinates of some of the batch's `count` rows, with their `weights`."""
        self._scaled, self.view, self.sample = scaled, scaled.view, sample
        self._weights = sample.points.new_ones(len(sample.points)) if weights is None else weights
        self.score = -math.inf
        self._options, self._actions, self._count = options, actions, count
        tunes_scale = options.outer.lengthscale is None and not isinstance(options.outer, Linear)
        groups = int(scaled.groups.max()) + 1
        if groups == 1 or not options.is_centred or not tunes_scale:
            groups = 0
        first, most = (
            max(math.log(noise / (count * _RIDGE_FLOOR)), 0)
            for noise in (_FIRST_NOISE, _MOST_NOISE)
        )
        self._position = np.r_[first, math.log(_FIRST_SCALE) * tunes_scale, np.zeros(groups)]
        self._low, self._high = np.transpose(
            [
                (0, most) if options.ridge is None else (first, first),
                np.log(_SCALES) if tunes_scale else (0, 0),
                *[(-_GROUP_REACH, _GROUP_REACH)] * groups,
            ]
        )
        self._start, spec = self._position, self._spec(self._position)
        pairs = sample._replace(points=spec.points(sample.points))
        self._diagonal = float(spec.kernel.diagonal(pairs).mean()) or 1.0

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self._hyperparameters(self._position)

    @property
    def is_at_ridge_floor(self) -> bool:
        return self._options.ridge is None and self._position[0] == 0

    @property
    def may_overfit(self) -> bool:
        """Whether it tunes so many lengthscales that its score flatters it."""
        return self._crowding > 1 and len(self._weights) >= 2 * _FOLDS

    @property
    def _crowding(self) -> float:
        """How much the prior is tightened, because few rows must set many lengthscales."""
        return max(_ROWS_PER_GROUP * (len(self._position) - 2) / len(self._weights), 1)

    def on(self, rows: Tensor | slice) -> "Search":
        """A copy that sees only those rows of the sample."""
        other = copy(self)
        other.sample, other._weights = self.sample.take(rows), self._weights[rows]
        return other

    def at(self, other: "Search") -> "Search":
        """A copy at the other's position."""
        moved = copy(self)
        moved._position = other._position
        return moved

    def weighted(self, weights: Tensor) -> "Search":
        """A copy whose rows have these weights."""
        other = copy(self)
        other._weights = weights
        return other

    def tied(self) -> "Search":
        """A fresh search in which all lengthscales keep their first ratios."""
        scaled = self._scaled.tied(self._scaled.groups >= 0)
        return Search(scaled, self._options, self.sample, self._actions, self._count, self._weights)

    def maximise(self, targets: Tensor) -> None:
        """Move toward the likeliest position for `targets`, and update `score`."""
        cost, low, high = partial(self._cost, targets), self._low, self._high
        position, lowest = descend(cost, self._position, low, high, _EVALUATIONS, _WORTH_A_STEP)
        self._position, self.score = np.clip(np.round(position * _GRID) / _GRID, low, high), -lowest

    def with_ridge_times(self, factor: float) -> "Search":
        """A copy with the ridge `factor` times as large, as far as it may rise."""
        other = copy(self)
        other._position = np.r_[
            min(self._position[0] + math.log(factor), self._high[0]), self._position[1:]
        ]
        return other

    def left_out_error(self, targets: Tensor) -> float:
        """The mean squared error in predicting each row from the others."""
        return float(self._left_out_squares(targets).mean())

    def validated_error(self, targets: Tensor) -> float:
        """The same, but each row is also left out of the tuning if that could matter."""
        if not self.may_overfit:
            return self.left_out_error(targets)
        total, folds = 0.0, torch.arange(len(targets), device=targets.device) % _FOLDS
        for fold in range(_FOLDS):
            others, rest = self.on(folds != fold), targets[folds != fold]
            others._position = self._start
            if rest.any(0).all():
                others.maximise(rest)
            total += float(self.at(others)._left_out_squares(targets)[folds == fold].sum())
        return total / len(targets)

    def left_out_errors(self, targets: Tensor) -> Tensor:
        return left_out_errors(*self._process(self._position), targets)

    def _left_out_squares(self, targets: Tensor) -> Tensor:
        errors = self.left_out_errors(targets)
        return errors.square().reshape(len(errors), -1).mean(1) * self._weights

    def _cost(self, targets: Tensor, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient."""
        found = log_likelihood(*self._process(position), targets)
        factors, by_group = position[2:], np.zeros(0)
        if len(factors):
            groups = self._scaled.groups.numpy(force=True)
            by_column = found.by_column.numpy(force=True)
            by_group = _GROUP_DEVIATION * np.bincount(groups, by_column) - self._crowding * factors
        gradient = np.r_[found.by_noise, found.by_scale, by_group]
        return self._crowding * np.square(factors).sum() / 2 - found.value, -gradient

    def _process(self, position: np.ndarray) -> tuple[PairKernel, Pairs, Tensor]:
        spec, ridge = self._hyperparameters(position)
        pairs = Pairs(spec.points(self.sample.points), self.sample.classes)
        # n * ridge is the noise variance, which a sample shares with the whole batch.
        return (
            spec.kernel,
            pairs,
            (self._count * ridge / self._weights).clamp_min(1e-9 * self._diagonal),
        )

    def _hyperparameters(self, position: np.ndarray) -> Hyperparameters:
        tuned = _RIDGE_FLOOR * math.exp(position[0]) * self._diagonal
        return Hyperparameters(self._spec(position), self._options.ridge or tuned)

    def _spec(self, position: np.ndarray) -> ModelSpec:
        outer, scaled = self._options.outer, self._scaled
        if outer.lengthscale is None:
            lengthscales = scaled.lengthscales * math.exp(position[1])
            if len(position) > 2:
                factors = torch.as_tensor(position[2:], device=lengthscales.device)
                lengthscales = lengthscales * (_GROUP_DEVIATION * factors).exp()[scaled.groups]
            is_shared = (lengthscales == lengthscales[0]).all()
            outer = outer.with_lengthscale(lengthscales[: 1 if is_shared else None].tolist())
        options = self._options
        return ModelSpec(
            self.view, outer, self._actions, options.is_centred, loadings=options.loadings
        )


def best_validated(searches: list[Search], targets: Tensor) -> Search:
    """The one that predicts best, of these tuned searches and their rivals with tied lengthscales."""
    rivals = [each.tied() for each in searches if each.may_overfit]
    for each in rivals:
        each.maximise(targets)
    return min([*searches, *rivals], key=lambda each: each.validated_error(targets))


def standardised(targets: Tensor, is_centred: bool) -> Tensor:
    """(n, c) the targets that vary, each with a mean square of one. Any setting fits a constant."""
    targets = targets.reshape(len(targets), -1)
    centred = targets - targets.mean(0) if is_centred else targets
    sizes = centred.abs().amax(0)
    scaled = (centred / sizes)[:, sizes > 1e-14 * targets.abs().amax(0)]
    return scaled / scaled.square().mean(0).sqrt()
