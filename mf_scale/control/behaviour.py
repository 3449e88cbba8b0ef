"""The logging rule, and how much it varied between steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity, largest_ratios, least_squares, second_moments
from mf_scale.storage.records import stored
from mf_scale.tuning.lbfgs import descend

_CURVED, _FOLDS, _CHI_SQUARE_QUANTILE = 8, 5, 1.074  # The last is at 70%.
_RARE_SHARE = 0.15  # Of an even one.
_LEAST_SHARES, _LEAST_TARGETING = 2.5, 1.5
_LEAST_NOISE = 1e-4  # With countless agents, a variance this small would still be of no use.
_RIDGE, _EVALUATIONS = 0.02, 100


@stored()
class Variation(NamedTuple):
    """How much the logged actions varied between steps, over what chance and the populations explain.

    Both are ratios of variances, and are about 1 under a fixed rule.

    Attributes:
        shares: for the share of agents that got each action, in the direction that varied least.
        targeting: for which agents got them, on average over the columns and actions.
    """

    shares: float
    targeting: float

    @property
    def has_shares(self) -> bool:
        return self.shares >= _LEAST_SHARES

    @property
    def has_targeting(self) -> bool:
        return self.targeting >= _LEAST_TARGETING

    @classmethod
    def of(cls, sums: StepSums, features: AgentFeatures, runs: np.ndarray) -> "Variation":
        """Steps with the same number in `runs` are left out together, as they may share their rule."""
        has_agents = sums.counts > 0
        grams = sums.grams[has_agents]
        counts = sums.counts[has_agents]
        runs = runs[has_agents.numpy()]
        everyone, linear = grams.sum(1), features.smoothest(0)
        gram = torch.tensordot(counts, everyone, 1)
        taken = torch.tensordot(counts, grams[:, :, 0], 1)
        rule = torch.linalg.solve(gram + 1e-3 * identity(gram), taken.T)
        # The commonest action takes what the others leave. A rare one gets its own warning.
        common = max(int((~are_rare(taken[:, 0].numpy())).sum()), 2)
        tested = taken[:, 0].argsort(descending=True)[1:common]
        chance = ((taken[:, 0].diag() - taken @ rule) / counts.sum())[tested][:, tested]
        surprises = (grams[:, :, 0, linear] - (everyone[:, linear] @ rule).mT)[:, tested]
        means, shares = everyone[:, 0], surprises[:, :, :1]
        spreads = (everyone.diagonal(dim1=1, dim2=2) - means.square())[:, linear][:, 1:].mean(0)
        varies = spreads > 1e-3  # Context is the same for all agents, so it cannot be aimed at.
        # Those who got an action against those who did not, within each step.
        aims = (surprises - shares * means[:, None, linear])[:, :, 1:]
        aims = aims[:, :, varies] / spreads[varies].sqrt()

        noise = chance / counts.median() + _LEAST_NOISE * identity(chance)
        shares = shares[:, :, 0] @ largest_ratios(second_moments(shares[:, :, 0]), noise)[1]
        causes = means[:, features.smoothest(_CURVED)]
        least = float(_unexplained(causes, shares, runs).min())
        if not varies.any():
            return cls(least, least)
        aims = (aims / noise.diagonal().sqrt()[:, None]).flatten(1)
        causes = torch.cat([causes, shares], dim=1)
        return cls(least, float(_unexplained(causes, aims, runs).mean()))


def are_rare(counts: np.ndarray) -> np.ndarray:
    return counts < _RARE_SHARE * counts.mean()


def _unexplained(given: Tensor, wanted: Tensor, runs: np.ndarray) -> np.ndarray:
    """Each target's variance around the better of a linear fit and a forest, which finds thresholds.

    It comes from a quantile, because a few steps always fall on the wrong side of a threshold.
    """
    from sklearn.ensemble import RandomForestRegressor  # Slow to load.
    from sklearn.linear_model import RidgeCV

    causes, targets = given.numpy(), wanted.numpy()
    forest = RandomForestRegressor(10, min_samples_leaf=2, random_state=0)
    errors = np.empty((2, *targets.shape))
    for is_left_out in (runs % _FOLDS == fold for fold in np.unique(runs % _FOLDS)):
        for own, model in zip(errors, (RidgeCV(np.logspace(-4, 2, 7)), forest), strict=True):
            model.fit(causes[~is_left_out], targets[~is_left_out].squeeze())
            own[is_left_out] = model.predict(causes[is_left_out]).reshape(-1, targets.shape[1])
    return np.quantile(np.square(errors - targets), 0.7, axis=1).min(axis=0) / _CHI_SQUARE_QUANTILE


def fit_rule(design: Tensor, actions: Tensor, count: int) -> Tensor:
    """(A, features) the weights of a multinomial logistic regression."""
    taken = torch.nn.functional.one_hot(actions, count).to(design).T

    def cost(position: np.ndarray) -> tuple[float, np.ndarray]:
        weights = design.new_tensor(position).view(count, -1)
        logs = (weights @ design.T).log_softmax(0)
        value = _RIDGE * weights.square().sum() / 2 - (taken * logs).sum()
        return float(value), (_RIDGE * weights + (logs.exp() - taken) @ design).flatten().numpy()

    start = (count * least_squares(design, taken.T - 1 / count, 1e-3)).T.flatten().numpy()
    limits = np.full(len(start), np.inf)
    best = descend(cost, start, -limits, limits, _EVALUATIONS, 0.01)[0]
    return design.new_tensor(best).view(count, -1)
