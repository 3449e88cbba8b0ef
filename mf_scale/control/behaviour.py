"""The logging rule, and how much it varied between steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.sums import StepSums
from mf_scale.dynamics.algebra import identity, least_squares, residuals
from mf_scale.storage.records import stored
from mf_scale.tuning.lbfgs import descend

_MOST_DIRECTIONS, _ROWS_PER_DIRECTION = 24, 8
_LEAST_SHARES, _LEAST_TARGETING = 2.5, 1.5
_LEAST_NOISE = 1e-4  # With countless agents, a variance this small would still be of no use.
_RIDGE, _EVALUATIONS = 0.02, 100


@stored("shares", "targeting")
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
    def of(cls, sums: StepSums, features: AgentFeatures) -> "Variation":
        grams, counts = sums.grams[sums.counts > 0], sums.counts[sums.counts > 0]
        everyone, linear = grams.sum(1), features.smoothest(0)
        gram, taken = (
            torch.tensordot(counts, everyone, 1),
            torch.tensordot(counts, grams[:, :, 0], 1),
        )
        rule = torch.linalg.solve(gram + 1e-3 * identity(gram), taken.T)
        chance = ((taken[:, 0].diag() - taken @ rule) / counts.sum())[1:, 1:]
        surprises = (grams[:, :, 0, linear] - (everyone[:, linear] @ rule).mT)[:, 1:]
        means, shares = everyone[:, 0], surprises[:, :, :1]
        # Those who got an action against those who did not, within each step.
        aims = (surprises - shares * means[:, None, linear])[:, :, 1:]
        spreads = (everyone.diagonal(dim1=1, dim2=2) - means.square())[:, linear][:, 1:].mean(0)

        count = min(_MOST_DIRECTIONS, len(counts) // _ROWS_PER_DIRECTION)
        axes = torch.linalg.svd(means - means.mean(0), full_matrices=False)[0][:, :count]
        causes = torch.nn.functional.pad(axes * len(counts) ** 0.5, (1, 0), value=1.0)
        inverse = 1 / counts
        scales = (inverse / inverse.mean()).rsqrt()[:, None]
        shares, aims = (
            residuals(scales * causes, scales * each.flatten(1)) for each in (shares, aims)
        )
        freedom = max(len(counts) - causes.shape[1], 1)
        noise = chance * inverse.mean() + _LEAST_NOISE * identity(chance)
        least = torch.linalg.eigvals(
            torch.linalg.solve(noise, shares.T @ shares / freedom)
        ).real.min()
        ratios = (aims.square().sum(0) / freedom).view(len(noise), -1) / noise.diagonal()[:, None]
        varies = spreads > 1e-3  # Context is the same for all agents, so it cannot be aimed at.
        targeting = (ratios / spreads)[:, varies].mean() if varies.any() else least
        return cls(float(least), float(targeting))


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
    return design.new_tensor(descend(cost, start, -limits, limits, _EVALUATIONS, 0.01)[0]).view(
        count, -1
    )
