"""Climbing the marginal likelihood over one view's lengthscales and the ridge."""

import math
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.views.raw import View
from mf_scale.ridge.likelihood import left_out_errors, log_likelihood
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.prepare import Hyperparameters, ModelSpec
from mf_scale.tuning.lbfgs import descend
from mf_scale.tuning.options import ModelOptions

_RIDGE_FLOOR = 1e-6
_FIRST_NOISE, _MOST_NOISE = 0.02, 20.0  # n * ridge, over the kernel's mean diagonal.
_FIRST_SCALE, _SCALES = 2.0, (1 / 16, 32.0)  # In median distances.
_GROUP_DEVIATION = 1.5  # Of the Gaussian prior on the log of a group's own factor.
_GROUP_REACH = 4.0  # In those deviations.
_EVALUATIONS = 15
_WORTH_A_STEP = 0.1  # In log likelihood.
_GRID = 16  # Results are rounded to 1 / this, so that rounding in the data cannot move them.


class Search:
    """Holds its place between calls, so each set of targets starts from the last one's best.

    The place is [log(ridge / floor), log scale, each group's log factor in prior deviations].
    """

    def __init__(
        self, view: View, options: ModelOptions, sample: Pairs, actions: int, count: int
    ) -> None:
        """`sample` holds unscaled coordinates of some of the batch's `count` rows."""
        self.view, self.name, self.sample = view, view.projection.view, sample
        self.score = -math.inf
        self._options, self._actions, self._count = options, actions, count
        tunes_scale = options.outer.lengthscale is None and options.outer.name != "linear"
        groups = int(view.groups.max()) + 1
        if groups == 1 or options.paper or not tunes_scale:
            groups = 0
        first, most = (
            max(math.log(noise / (count * _RIDGE_FLOOR)), 0)
            for noise in (_FIRST_NOISE, _MOST_NOISE)
        )
        self._place = np.r_[first, math.log(_FIRST_SCALE) * tunes_scale, np.zeros(groups)]
        self._low, self._high = np.transpose(
            [
                (0, most) if options.ridge is None else (first, first),
                np.log(_SCALES) if tunes_scale else (0, 0),
                *[(-_GROUP_REACH, _GROUP_REACH)] * groups,
            ]
        )
        space = self._space(self._place)
        scaled = sample._replace(points=space.points(sample.points))
        self._diagonal = float(space.kernel.diagonal(scaled).mean()) or 1.0

    @property
    def setting(self) -> Hyperparameters:
        return self._setting(self._place)

    @property
    def is_at_ridge_floor(self) -> bool:
        return self._options.ridge is None and self._place[0] == 0

    def climb(self, targets: Tensor) -> None:
        """Move toward the likeliest setting for `targets`, and update `score`."""
        cost, low, high = partial(self._cost, targets), self._low, self._high
        place, lowest = descend(cost, self._place, low, high, _EVALUATIONS, _WORTH_A_STEP)
        self._place, self.score = np.clip(np.round(place * _GRID) / _GRID, low, high), -lowest

    def stiffened(self, factor: float) -> "Search":
        """A copy with the ridge `factor` times as large, as far as it may rise."""
        other = copy(self)
        other._place = np.r_[min(self._place[0] + math.log(factor), self._high[0]), self._place[1:]]
        return other

    def left_out_error(self, targets: Tensor) -> float:
        """The mean squared error in predicting each row from the others."""
        return float(left_out_errors(*self._process(self._place), targets).square().mean())

    def _cost(self, targets: Tensor, place: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient."""
        found = log_likelihood(*self._process(place), targets)
        factors, by_group = place[2:], np.zeros(0)
        if len(factors):
            groups, pulls = self.view.groups.numpy(force=True), found.by_column.numpy(force=True)
            by_group = _GROUP_DEVIATION * np.bincount(groups, pulls) - factors
        gradient = np.r_[found.by_noise, found.by_scale, by_group]
        return np.square(factors).sum() / 2 - found.value, -gradient

    def _process(self, place: np.ndarray) -> tuple[PairKernel, Pairs, float]:
        space, ridge = self._setting(place)
        pairs = Pairs(space.points(self.sample.points), self.sample.classes)
        # n * ridge is the noise variance, which a sample shares with the whole batch.
        return space.kernel, pairs, max(self._count * ridge, 1e-9 * self._diagonal)

    def _setting(self, place: np.ndarray) -> Hyperparameters:
        tuned = _RIDGE_FLOOR * math.exp(place[0]) * self._diagonal
        return Hyperparameters(self._space(place), self._options.ridge or tuned)

    def _space(self, place: np.ndarray) -> ModelSpec:
        outer, view = self._options.outer, self.view
        if outer.lengthscale is None:
            lengthscales = view.lengthscales * math.exp(place[1])
            if len(place) > 2:
                factors = torch.as_tensor(place[2:], device=lengthscales.device)
                lengthscales = lengthscales * (_GROUP_DEVIATION * factors).exp()[view.groups]
            is_shared = (lengthscales == lengthscales[0]).all()
            outer = outer.with_lengthscale(lengthscales[: 1 if is_shared else None].tolist())
        return ModelSpec(view.projection, outer, self._actions, self._options.paper)
