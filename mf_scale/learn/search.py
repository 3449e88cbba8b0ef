"""Climbing the marginal likelihood over one view's lengthscales and the ridge."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mf_scale.learn.options import ModelOptions
from mf_scale.learn.regression import Setting, Space
from mf_scale.learn.views import View
from mf_scale.solvers.descent import descend
from mf_scale.solvers.kernel import Pairs
from mf_scale.solvers.likelihood import log_likelihood

RIDGE_FLOOR = 1e-6
_FIRST_NOISE, _MOST_NOISE = 0.02, 20.0  # n * ridge, over the kernel's mean diagonal.
_FIRST_SCALE, _SCALES = 2.0, (1 / 16, 32.0)  # In median distances.
_GROUP_DEVIATION = 1.5  # Of the Gaussian prior on the log of a group's own factor.
_GROUP_REACH = 4.0  # In those deviations.
_EVALUATIONS = 15
_WORTH_A_STEP = 0.1  # In log likelihood.
_GRID = 16  # Results are rounded to 1 / this, so that rounding in the data cannot move them.


class Search:
    """Holds its place between calls, so each set of targets starts from the last one's best.

    The place is [log(noise / floor), log scale, each group's log factor in prior deviations].
    """

    def __init__(
        self, view: View, options: ModelOptions, sample: Pairs, actions: int, count: int
    ) -> None:
        """`sample` holds unscaled coordinates of some of the batch's `count` rows."""
        self.view, self.score = view, -math.inf
        self._options, self._sample, self._actions, self._count = options, sample, actions, count
        tunes_scale = options.outer.lengthscale is None and options.outer.name != "linear"
        groups = int(view.groups.max()) + 1
        groups *= tunes_scale and groups > 1 and not options.paper
        self._place = np.zeros(2 + groups)
        self._place[1] = math.log(_FIRST_SCALE) * tunes_scale
        self._floor = count * RIDGE_FLOOR
        first, most = (
            max(math.log(noise / self._floor), 0) for noise in (_FIRST_NOISE, _MOST_NOISE)
        )
        self._place[0] = first
        self._bounds = [
            (0, most) if options.ridge is None else (first, first),
            tuple(map(math.log, _SCALES)) if tunes_scale else (0, 0),
            *[(-_GROUP_REACH, _GROUP_REACH)] * groups,
        ]
        space = self._space(self._place)
        self._diagonal = float(space.kernel.diagonal(space.points(sample.points)).mean()) or 1.0

    @property
    def setting(self) -> Setting:
        return self._setting(self._place)

    @property
    def is_at_ridge_floor(self) -> bool:
        return self._options.ridge is None and self._place[0] == 0

    def climb(self, targets: Tensor) -> None:
        """Move toward the best setting for `targets`, and update `score`."""
        cost, (low, high) = partial(self._cost, targets), np.transpose(self._bounds)
        place, lowest = descend(cost, self._place, low, high, _EVALUATIONS, _WORTH_A_STEP)
        self._place, self.score = np.clip(np.round(place * _GRID) / _GRID, low, high), -lowest

    def _cost(self, targets: Tensor, place: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient."""
        space, ridge = self._setting(place)
        pairs = Pairs(space.points(self._sample.points), self._sample.classes)
        # n * ridge is the noise variance, which a sample shares with the whole batch.
        noise = max(self._count * ridge, 1e-9 * self._diagonal)
        likelihood = log_likelihood(space.kernel, pairs, noise, targets)
        factors, by_group = place[2:], np.zeros(0)
        if len(factors):
            groups, pulls = (
                self.view.groups.numpy(force=True),
                likelihood.by_column.numpy(force=True),
            )
            by_group = _GROUP_DEVIATION * np.bincount(groups, pulls) - factors
        gradient = np.r_[likelihood.by_noise, likelihood.by_scale, by_group]
        return np.square(factors).sum() / 2 - likelihood.value, -gradient

    def _setting(self, place: np.ndarray) -> Setting:
        tuned = RIDGE_FLOOR * math.exp(place[0]) * self._diagonal
        return Setting(self._space(place), self._options.ridge or tuned)

    def _space(self, place: np.ndarray) -> Space:
        outer, view = self._options.outer, self.view
        if outer.lengthscale is None:
            lengthscales = view.lengthscales * math.exp(place[1])
            if len(place) > 2:
                factors = torch.as_tensor(place[2:], device=lengthscales.device)
                lengthscales = lengthscales * (_GROUP_DEVIATION * factors).exp()[view.groups]
            is_shared = (lengthscales == lengthscales[0]).all()
            outer = outer.with_lengthscale(lengthscales[: 1 if is_shared else None].tolist())
        return Space(view.projection, outer, self._actions, self._options.paper)
