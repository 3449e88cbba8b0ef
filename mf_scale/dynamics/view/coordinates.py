"""Finds the few functions of a population's summaries that its reward and its future depend on."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.model.observed import Observed
from mf_scale.embedding.noise import square_root
from mf_scale.embedding.views.latent import (
    MOST_COORDINATES,
    curve_terms,
    straightened,
    straightened_error,
)
from mf_scale.embedding.views.polynomials import monomials, polynomial
from mf_scale.ridge.algebra import (
    by_action,
    identity,
    largest_ratios,
    least_squares,
    residuals,
    second_moments,
    whitening,
)
from mf_scale.ridge.evidence import BlockRidge, weights_of

_MOST_PREDICTIVE = 24
_CURVATURE_COST = 0.03  # For each unit of a direction's variance that earlier ones explain.
# What a direction must have of its own, as shares of its signal and of its noise.
_LEAST_OF_SIGNAL, _LEAST_OF_NOISE = 0.05, 0.2
_LEAST_RELEVANCE = 0.01
_PROBES = 512


class Coordinates(NamedTuple):
    """straightened(summaries @ basis, curves), with variances of one."""

    basis: Tensor
    curves: Tensor

    @classmethod
    def first_of(cls, log: Observed) -> "Coordinates":
        basis = _standardised(log.before, identity(log.noise)[:, :1])
        return cls(basis, _curves(log.onto(basis)))

    def apply(self, log: Observed) -> Observed:
        log = log.onto(self.basis)
        probes = log.before[:_PROBES]
        errors = (straightened_error(probes, each, self.curves) for each in square_root(log.noise))
        noise = torch.stack([second_moments(each) for each in errors]).sum(0)
        before, after = (straightened(each, self.curves) for each in (log.before, log.after))
        return replace(log, before=before, after=after, noise=noise)


def find_coordinates(log: Observed, roughness: Tensor, gamma: float) -> Coordinates | None:
    """Each stage narrows down the result of the one before. None if nothing predicts anything.

    `log` is in uncorrelated directions that stand out from the noise. `roughness` is a quadratic
    cost on them, as a rough function of the agents folds back soon after the log ends.
    """
    basis = _predictive(log)
    if not basis.shape[1]:
        return None
    basis = basis @ _independent(log.onto(basis), basis.T @ roughness @ basis)
    basis = _standardised(log.before, basis)
    linear = log.onto(basis)
    terms = curve_terms(linear.before)
    curves = _standardised(terms, _curves(linear))
    curves = curves @ _relevant(Coordinates(basis, curves).apply(log), gamma)
    return Coordinates(basis, _standardised(terms, curves))


def _standardised(table: Tensor, weights: Tensor) -> Tensor:
    """Scaled to a variance of one. The first row sets the signs, which eigenvectors leave open."""
    values = table @ weights
    return weights / values.std(0).clamp_min(1e-12).copysign(values[0])


def _predictive(log: Observed) -> Tensor:
    """The directions whose canonical correlation with the reward and the future exceeds chance."""
    outcomes = torch.column_stack([log.after * log.continues[:, None], log.rewards, log.continues])
    causes, outcomes = (residuals(log.taken, each) for each in (log.before, outcomes))
    white, white_outcomes = whitening(second_moments(causes)), whitening(second_moments(outcomes))
    cross = white @ (causes.T @ outcomes / len(log)) @ white_outcomes
    directions, correlations, _ = torch.linalg.svd(cross)
    count = int((correlations > 2 * (log.width / len(log)) ** 0.5 + 0.05).sum())
    return white @ directions[:, : min(count, _MOST_PREDICTIVE)]


def _independent(log: Observed, roughness: Tensor) -> Tensor:
    """Adds, one at a time, the direction whose own part moves most predictably.

    Its own part is what no polynomial of the earlier directions explains.
    """
    distances = (log.before - log.before.median(0).values).square().sum(1)
    # With full weight on far-out populations, directions that see only those would win.
    weights = (-distances / (1.5 * distances.quantile(0.5) + 1e-3)).exp()
    weights = weights / weights.mean()
    centre, roots = weights @ log.before / len(log), weights.sqrt()[:, None]
    before, after = log.before - centre, log.after - centre
    total, going = second_moments(roots * before), roots * log.continues[:, None]

    basis = log.noise[:, :0]
    while (count := basis.shape[1]) < min(log.width, MOST_COORDINATES):
        known = polynomial(before @ basis)
        explained = least_squares(roots * known, roots * before)
        own, next_own = before - known @ explained, after - polynomial(after @ basis) @ explained
        apart = identity(total) - basis @ least_squares(roots * before @ basis, roots * before)
        noise = apart.T @ log.noise @ apart
        signal = second_moments(roots * own) - noise
        causes = going * torch.column_stack([own, log.taken])
        cost = second_moments(residuals(causes, going * next_own)) + noise + roughness
        best = apart @ largest_ratios(signal, cost + _CURVATURE_COST * (total - signal))[1][:, 0]
        best = best * (best @ total @ best).clamp_min(1e-300).rsqrt()

        noisy = best @ log.noise @ best
        least = max(_LEAST_OF_SIGNAL * (1 - noisy), _LEAST_OF_NOISE * noisy)
        if count and best @ signal @ best < least:
            break
        basis = torch.column_stack([basis, best])
    return basis


def _curves(log: Observed) -> Tensor:
    """Takes a polynomial of the earlier columns off each one, if it then moves more predictably."""
    terms, next_terms = curve_terms(log.before), curve_terms(log.after)
    curves = identity(terms)[:, [*range(1, log.width), -1]]
    for column in range(1, log.width):
        earlier = curve_terms(log.before * (identity(log.noise)[:column].sum(0)))
        plain = curves[:, column]
        bent = plain - least_squares(earlier, log.before[:, column], ridge=1e-3)
        causes = torch.column_stack([log.taken, log.before[:, :column]])
        surprises = [
            residuals(torch.column_stack([causes, terms @ each]), next_terms @ each).var()
            for each in (plain, bent)
        ]
        curves[:, column] = bent if surprises[1] < surprises[0] else plain
    return curves


def _relevant(log: Observed, gamma: float) -> Tensor:
    """Leaves out directions that move neither the reward nor the masks, now or later, in a cubic model."""
    every = identity(log.noise)
    if log.width <= 2:
        return every

    def blocks(points: Tensor, taken: Tensor) -> list[Tensor]:
        curved = monomials(points, 2), monomials(points, 3)
        return [taken, *points.split(1, dim=1), by_action(points, taken), *curved]

    rewards, chosen = log.rewards - log.rewards.mean(), log.region - log.region.mean(0)
    masks = log.varying_masks
    targets = torch.column_stack([log.after - log.before, masks, rewards, 1 - log.continues])
    weights = weights_of(BlockRidge.fit(blocks(log.before, log.taken), targets).posteriors)

    def predicted(shift: Tensor) -> Tensor:
        return torch.cat(blocks(log.before[:_PROBES] + shift, log.taken[:_PROBES]), 1) @ weights

    slopes = torch.stack([predicted(each) - predicted(-each) for each in every / 10], dim=2) * 5
    jacobians = slopes[:, : log.width] + every
    # An ending forfeits all later rewards, so it counts as that many.
    stake = log.rewards.square().mean() / (1 - gamma) ** 2
    now = sum(map(second_moments, slopes[:, log.width : -1].unbind(1)))
    # An operator who holds a coordinate steady hides what it would cost to let it go.
    followed = least_squares(log.before - log.before.mean(0), chosen)
    now = now + followed @ followed.T
    gramian = now = now + stake * second_moments(slopes[:, -1])
    for _ in range(10):  # The observability Gramian of the reward.
        gramian = now + gamma * (jacobians.mT @ gramian @ jacobians).mean(0)
    levels, directions = torch.linalg.eigh(gramian)
    count = max(int((levels > _LEAST_RELEVANCE * levels[-1]).sum()), 2)
    if count == log.width:
        return every
    # Later stages treat each coordinate's noise by itself, so turn to where it is uncorrelated.
    kept = log.onto(directions[:, -count:])
    return directions[:, -count:] @ largest_ratios(kept.noise, kept.before.T.cov())[1].flip(1)
