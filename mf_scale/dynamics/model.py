"""The fitted dynamics: each action's step, its reward, and its chance of ending the episode."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import (
    capped,
    cubature,
    identity,
    least_squares,
    residuals,
    second_moments,
)
from mf_scale.dynamics.equations import MOST_NOISE, Equations
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.observed import SAMPLE, Observed
from mf_scale.dynamics.scatter import Scatter
from mf_scale.ridge.evidence import LEAST_VARIANCE, BlockRidge, Posterior, block_numbers, weights_of

_LEAST_SHOCK = 1e-3  # A variance.
_EVIDENCE_STEPS = 4


class Outcomes(NamedTuple):
    """What follows m pairs. `draws` are (2 k, m, k) equally likely next coordinates."""

    draws: Tensor
    rewards: Tensor
    continues: Tensor


@dataclass(frozen=True, eq=False)
class Dynamics:
    """Functions of the true coordinates, learned from noisy ones.

    Attributes:
        posteriors: one for the step in each coordinate, the reward, and the ending if there is any.
        noise: the covariance of the sampling noise that is drawn afresh at each step.
        shocks: that of a typical true step.
    """

    features: Features
    posteriors: list[Posterior]
    scatter: Scatter
    noise: Tensor
    shocks: Tensor
    mean_reward: float

    @classmethod
    def fit(cls, log: Observed, noise_weights: Tensor) -> "Dynamics":
        """A rough fit on a sample gives the scatter, which then weighs all rows.

        `noise_weights` are those of `local_noise`.
        """
        sample, width = log.take(SAMPLE), log.width
        features, mean_reward = Features.fit(sample, len(log)), float(log.rewards.mean())
        ends = [] if log.continues.all() else [1 - log.continues]
        targets = torch.column_stack([log.after - log.before, log.rewards - mean_reward, *ends])
        blocks = features.blocks(sample.before, sample.taken)
        rough = BlockRidge.fit(blocks, targets[SAMPLE])
        errors = rough.residuals * rough.inflation.sqrt()
        errors[:, :width] *= (sample.continues / sample.continues.mean().sqrt())[:, None]
        scatter = Scatter.fit(sample.before, sample.taken, errors)

        of_reward = rough.posteriors[width].mean
        equations = Equations(features, scatter, noise_weights, of_reward, sample.taken.mean(0))
        grams, moments = equations.sums(log, targets, errors)
        fits, numbers = rough.posteriors, block_numbers(blocks)
        for _ in range(_EVIDENCE_STEPS):
            each = zip(grams, moments, fits, targets.var(0), strict=True)
            fits = [Posterior.of(gram, b, numbers, fit.priors, var) for gram, b, fit, var in each]

        steps = scatter.covariance[:width, :width]
        noise = capped(log.noise, MOST_NOISE * steps)
        shocks = steps - capped(noise + _carried(sample, noise), steps)
        shocks += _LEAST_SHOCK * identity(shocks)
        return cls(features, fits, scatter, noise, shocks, mean_reward)

    def __call__(self, points: Tensor, taken: Tensor) -> Outcomes:
        predicted, width = (
            self.features(points, taken) @ weights_of(self.posteriors),
            points.shape[1],
        )
        steps, rewards, ends = predicted.tensor_split([width, width + 1], dim=1)
        scales = self.scatter.ratios(points, taken)[:, :width].sqrt()
        draws = points + steps + cubature(self.shocks)[:, None] * scales
        return Outcomes(draws, self.mean_reward + rewards[:, 0], (1 - ends.sum(1)).clamp(0, 1))


def _carried(sample: Observed, noise: Tensor) -> Tensor:
    """The covariance that noise in the first state leaves in a linear prediction of the next."""
    going = sample.take(sample.continues > 0)
    before, after = (residuals(going.taken, each) for each in (going.before, going.after))
    total = second_moments(before) + LEAST_VARIANCE * identity(noise)
    noise, slopes = capped(noise, 0.8 * total), least_squares(before, after)
    return slopes.T @ (noise + noise @ torch.linalg.solve(total - noise, noise)) @ slopes
