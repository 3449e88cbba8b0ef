"""The fitted dynamics: each action's step, its reward, and its chance of ending the episode."""

from dataclasses import dataclass, replace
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
from mf_scale.dynamics.behaviour import Operator
from mf_scale.dynamics.equations import MOST_NOISE, Equations
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.freshness import Successions
from mf_scale.dynamics.observed import SAMPLE, Observed
from mf_scale.dynamics.scatter import Scatter
from mf_scale.ridge.evidence import LEAST_VARIANCE, BlockRidge, Posterior, block_numbers, weights_of
from mf_scale.runtime.devices import CPU

_LEAST_SHOCK = 1e-3  # A variance.
_EVIDENCE_STEPS = 4
_PROBES = slice(2048)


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
    operator: Operator | None = None

    @classmethod
    def rough(cls, sample: Observed, rows: int) -> "Dynamics":
        """Plain regressions on a sample of so many `rows`. They take sampling noise for real."""
        features, mean_reward = Features.fit(sample, rows), float(sample.rewards.mean())
        targets = _targets(sample, mean_reward, can_end=not sample.continues.all())
        fit = BlockRidge.fit(features.blocks(sample.before, sample.taken), targets)
        errors, width = fit.residuals * fit.inflation.sqrt(), sample.width
        errors[:, :width] *= (sample.continues / sample.continues.mean().sqrt())[:, None]
        scatter = Scatter.fit(sample.before, sample.taken, errors)
        shocks = scatter.covariance[:width, :width]
        return cls(features, fit.posteriors, scatter, 0 * shocks, shocks, mean_reward)

    @classmethod
    def fit(
        cls,
        log: Observed,
        noise_weights: Tensor,
        device: torch.device = CPU,
        successions: Successions | None = None,
    ) -> "Dynamics":
        """All rows count, weighed by the rough fit's scatter. See `local_noise` for the weights.

        Only the sums over rows run on `device`.
        """
        sampled = successions.chance_of_sampling() if successions else 1.0
        log = replace(log, noise=sampled * log.noise)
        sample = log.take(SAMPLE)
        rough = cls.rough(sample, len(log))
        features, fits = rough.features, rough.posteriors
        targets = _targets(log, rough.mean_reward, can_end=len(fits) > log.width + 1)
        errors = targets[SAMPLE] - features(sample.before, sample.taken) @ weights_of(fits)
        of_reward, shares = fits[log.width].mean, sample.taken.mean(0)
        equations = Equations(features, rough.scatter, sampled * noise_weights, of_reward, shares)
        errors *= sample.continues[:, None]
        equations = equations.with_true_share(log.take(_PROBES), errors[_PROBES])
        if (operator := Operator.fit(sample, features)) and successions:
            knew = successions.chance_of_knowing(operator, features, noise_weights)
            equations = equations.with_on_sample(sample, 1 - knew)
        sums = equations.to(device).sums(log.to(device), targets.to(device))
        (grams, moments), variances = (each.cpu() for each in sums), targets.var(0)
        numbers = block_numbers(features.blocks(log.before[:1], log.taken[:1]))
        for _ in range(_EVIDENCE_STEPS):
            each = zip(grams, moments, fits, variances, strict=True)
            fits = [Posterior.of(gram, b, numbers, fit.priors, var) for gram, b, fit, var in each]

        noise = capped(log.noise, MOST_NOISE * rough.shocks)
        shocks = rough.shocks - capped(noise + _carried(sample, noise), rough.shocks)
        shocks += _LEAST_SHOCK * identity(shocks)
        return replace(rough, posteriors=fits, noise=noise, shocks=shocks, operator=operator)

    def __call__(self, points: Tensor, taken: Tensor) -> Outcomes:
        predicted = self.features(points, taken) @ weights_of(self.posteriors)
        width = points.shape[1]
        steps, rewards, ends = predicted.tensor_split([width, width + 1], dim=1)
        scales = self.scatter.ratios(points, taken)[:, :width].sqrt()
        draws = points + steps + cubature(self.shocks)[:, None] * scales
        return Outcomes(draws, self.mean_reward + rewards[:, 0], (1 - ends.sum(1)).clamp(0, 1))

    def weighted_residuals(self, rows: Observed, design: Tensor) -> Tensor:
        """(m, targets) each residual over its variance. `design` has the rows' features."""
        targets = _targets(rows, self.mean_reward, can_end=len(self.posteriors) > rows.width + 1)
        return (targets - design @ weights_of(self.posteriors)) * self.scatter.precisions(rows)


def _targets(log: Observed, mean_reward: float, can_end: bool) -> Tensor:
    ends = [1 - log.continues] * can_end
    return torch.column_stack([log.after - log.before, log.rewards - mean_reward, *ends])


def _carried(sample: Observed, noise: Tensor) -> Tensor:
    """The covariance that noise in the first state leaves in a linear prediction of the next."""
    going = sample.take(sample.continues > 0)
    before, after = (residuals(going.taken, each) for each in (going.before, going.after))
    total = second_moments(before) + LEAST_VARIANCE * identity(noise)
    noise, slopes = capped(noise, 0.8 * total), least_squares(before, after)
    return slopes.T @ (noise + noise @ torch.linalg.solve(total - noise, noise)) @ slopes
