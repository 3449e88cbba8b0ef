"""The model that best explains smoothed states: the second half of a round of EM."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity, second_moments
from mf_scale.dynamics.banded import ChainPosterior
from mf_scale.dynamics.chains import Chains
from mf_scale.dynamics.features import Features, factors
from mf_scale.dynamics.state_space import SHIFT, Linearised, StateSpace
from mf_scale.ridge.evidence import LEAST_VARIANCE, Posterior, precision_factor, weights_of
from mf_scale.runtime.devices import CPU, moved_to

_LEAST_RESOLVED = 0.55  # With less, a step of the weights could overshoot by more than its length.
_DAMPING = 0.05
_THINNING, _PRIOR_STEPS = 4, 2
_NOISE_PRIOR_ROWS = 10
_LEAST_ON_SAMPLE = 0.3  # A curved reward gives a lesser share even if there is none.


class Residuals(NamedTuple):
    """The errors at smoothed states.

    Attributes:
        covariances: (n, d, d) of the states, given the log.
        joint: (n, d, targets) the covariance of the state with each error.
        unresolved: (n, targets, targets) that of the errors.
    """

    near: Linearised
    covariances: Tensor
    joint: Tensor
    unresolved: Tensor

    @classmethod
    def of(cls, model: StateSpace, chains: Chains, path: ChainPosterior) -> "Residuals":
        near, at, d = Linearised.of(model, chains, path.means), chains.at, path.means.shape[1]
        here, cross, there = path.covariances[at], path.cross[at], path.covariances[at + 1]
        loadings = here.new_zeros(len(at), near.errors.shape[1], d)
        loadings[:, :d], loadings[:, d] = near.transitions, near.loadings
        joint, ahead = -here @ loadings.mT, -cross.mT @ loadings.mT
        joint[:, :, :d] += cross
        ahead[:, :, :d] += there
        unresolved = -loadings @ joint
        unresolved[:, :d] += ahead
        return cls(near, here, joint, unresolved)

    @property
    def resolved(self) -> Tensor:
        """(n, targets) the share of each error's variance that the log reveals."""
        return (1 - self.unresolved.diagonal(dim1=1, dim2=2) / self.near.variances).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class Sums:
    """Normal equations, which add up over rows.

    Attributes:
        grams: (targets, F, F) the information in the rows, if their states were known.
        spreads: (targets, F, F) what the states' uncertainty adds to the features' squares.
        scores: (targets, F) the gradient of the log likelihood.
        resolved: (targets,) the share of that information that is left, for a feature that changes
            from step to step.
        certain: (targets,) the same, less what the agents' luck explains of the reward.
        lasting: (targets,) the share of the rows along which errors cancel.
    """

    grams: Tensor
    spreads: Tensor
    scores: Tensor
    resolved: Tensor
    certain: Tensor
    lasting: Tensor
    features: Features

    @classmethod
    def of(
        cls, model: StateSpace, chains: Chains, found: Residuals, device: torch.device = CPU
    ) -> "Sums":
        """Only the Gram matrices are summed on `device`."""
        near, features, d = found.near, model.dynamics.features, model.dynamics.layout.moving
        rows, (raw, *moved) = near.rows, near.raws
        own = factors(rows.before, rows.taken, features.quadratics)[:, :, None]
        # A feature's product with an error has the mean of the two, plus their covariance.
        pulls = found.joint * near.weights[:, None] / SHIFT
        terms = zip(
            [raw, *moved],
            [near.errors * near.weights - pulls.sum(1), *pulls.unbind(1)],
            strict=True,
        )
        table = sum(each.T @ (own * pull[:, None]).flatten(1) for each, pull in terms)
        table = (features.whitening.T @ table).unflatten(1, (own.shape[1], -1))
        resolved = (found.resolved * near.weights).sum(0) / near.weights.sum(0)
        # What the sample explains of a reward is still noise in its mean.
        explained = (near.surprises @ model.on_sample).square() * near.weights[:, d]
        certain = resolved.clone()
        certain[d] /= 1 + explained.mean()
        grams = _grams(features, raw, own[:, :, 0], near.weights, device)
        # One random error for each of a few rows is enough, as the spreads only set the step's length.
        few = slice(None, None, _THINNING)
        signs = raw.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], (len(raw[few]), 1, d)))
        errors = (torch.linalg.cholesky_ex(found.covariances[few])[0] * signs).sum(2) / SHIFT
        blur = (torch.stack([each[few] - raw[few] for each in moved], dim=2) * errors[:, None]).sum(
            2
        )
        spreads = _grams(features, blur, own[few, :, 0], _THINNING * near.weights[few], device)
        lasting = torch.full_like(resolved, 1 - float(chains.is_first.double().mean()))
        # Nothing pins down a hidden cause's slow changes.
        lasting[model.dynamics.layout.seen : d] = 0
        return cls(
            grams,
            spreads,
            table[features.places, features.factors].T,
            resolved,
            certain,
            lasting,
            features,
        )

    def equations(self, model: StateSpace) -> tuple[Tensor, Tensor]:
        """Both sides of those whose solution is a cautious Newton step from the model's weights."""
        left = self._information(self.resolved.clamp_min(_LEAST_RESOLVED)) + self.spreads
        weights = weights_of(model.dynamics.posteriors).T
        return left, (left * weights[:, None]).sum(2) + self.scores

    def revealed(self, model: StateSpace) -> list[Posterior]:
        """The model's posteriors, with only the information that the log reveals."""
        features, fits = model.dynamics.features, model.dynamics.posteriors
        return [
            fit._replace(lower=precision_factor(gram, fit.priors[features.numbers]))
            for fit, gram in zip(
                fits, self._information(self.certain.clamp_min(_DAMPING / 2)), strict=True
            )
        ]

    def _information(self, shares: Tensor) -> Tensor:
        """(targets, F, F). Errors in the states cancel along a chain, so slow features lose none."""
        return torch.lerp(self._slow, self.grams, shares[:, None, None])

    @cached_property
    def _slow(self) -> Tensor:
        """The part of the Gram matrices that the features of the state alone account for."""
        count = int((self.features.lags < 0).sum())
        slow = self.grams.clone()
        among = slow[:, :count, :count]
        among += 1e-9 * among[:, :1, :1] * identity(among)
        lower = torch.linalg.cholesky(among)
        root = torch.linalg.solve_triangular(lower, self.grams[:, :count, count:], upper=False)
        slow[:, count:, count:] = root.mT @ root
        return slow.mul_(self.lasting[:, None, None])


def _grams(
    features: Features, raw: Tensor, own: Tensor, weights: Tensor, device: torch.device
) -> Tensor:
    design = moved_to(features, device).of(raw.to(device), own.to(device))
    return torch.stack([(design.T * each) @ design for each in weights.T.to(device)]).cpu()


def with_weights(model: StateSpace, information: Tensor, moments: Tensor) -> StateSpace:
    """Solves the normal equations, and updates the blocks' priors."""
    dynamics, variances = model.dynamics, model.dynamics.targets(model.dynamics.sample).var(0)
    fits = dynamics.posteriors
    for _ in range(_PRIOR_STEPS):
        fits = [
            Posterior.of(gram, moment, dynamics.features.numbers, fit.priors, variance)
            for gram, moment, fit, variance in zip(
                information, moments, fits, variances, strict=True
            )
        ]
    return replace(model, dynamics=replace(dynamics, posteriors=fits))


def with_noise(
    model: StateSpace, chains: Chains, path: ChainPosterior, found: Residuals
) -> StateSpace:
    """Each variance becomes its smoothed errors' squares, over the share that the log resolves.

    That has the fixed point of EM, and reaches it far sooner.
    """
    near, dynamics, layout = found.near, model.dynamics, model.dynamics.layout
    rows, k, d = near.rows, layout.seen, layout.moving
    used = near.errors.new_tensor([each.freedom for each in dynamics.posteriors]) / len(rows)
    errors, counts = near.errors / (1 - used.clamp_max(0.5)).sqrt(), near.weights > 0
    misfits = (errors.square() + LEAST_VARIANCE) * near.weights
    scatter = dynamics.scatter.updated(near.causes, rows.taken, misfits, found.resolved * counts)
    scales = near.weights.sqrt()[:, :, None] * near.weights.sqrt()[:, None]
    moments = ((errors[:, :, None] * errors[:, None] + found.unresolved) * scales).mean(0)
    moments += 1e-3 * identity(moments)
    scales = (scatter.covariance.diagonal() / moments.diagonal()).sqrt()
    scatter = replace(scatter, covariance=moments * scales.outer(scales))

    # The reward is compared with the states that the other looks give, as it has pulled these to it.
    own = (path.covariances[chains.at] * near.loadings[:, None]).sum(2)
    whole = near.errors[:, d] / found.resolved[:, d].clamp_min(_DAMPING)
    pulled = (own[:, :k] * near.slopes[:, :k]).sum(1) * whole * near.weights[:, d]
    surprises = near.surprises + pulled[:, None]
    # The two surprises nearly cancel, so only one of them can be given a share.
    products = (whole + surprises @ model.on_sample) @ surprises
    shares = (products / (surprises.square().sum(0) + 1e-3 * whole @ whole + 1e-12)).clamp(0, 1)
    shares *= (shares * products == (shares * products).max()) & (shares > _LEAST_ON_SAMPLE)

    # Only the middle of a chain tells sampling noise from the shocks.
    middle, noise = chains.at[~chains.is_first], model.noise
    variances = near.deviations[middle].square() * noise.covariance.diagonal()
    misses = ((chains.seen - path.means[:, :k])[middle].square() / variances).sum(0)
    resolved = (1 - path.covariances[middle].diagonal(dim1=1, dim2=2)[:, :k] / variances).sum(0)
    scales = ((misses + _NOISE_PRIOR_ROWS) / (resolved.relu() + _NOISE_PRIOR_ROWS)).sqrt()
    scales **= len(middle) / len(chains)  # Or a few rows that join by chance would set the noise.
    # A reward that follows the sample would vouch for it, until its shares are known.
    scales **= (1 - (shares - model.on_sample).abs().sum()).relu()
    noise = replace(noise, covariance=noise.covariance * scales * scales[:, None])

    dynamics = replace(dynamics, scatter=scatter, sample=rows)
    return replace(
        model, dynamics=dynamics, noise=noise, start=start_of(chains, path), on_sample=shares
    )


def start_of(chains: Chains, path: ChainPosterior) -> tuple[Tensor, Tensor]:
    """Half from the chains' first states and half from all, as a policy may be started anywhere."""
    means, covariances, groups = (
        path.means,
        path.covariances,
        (chains.at[chains.is_first], slice(None)),
    )
    mean = torch.stack([means[each].mean(0) for each in groups]).mean(0)
    moments = [second_moments(means[each] - mean) + covariances[each].mean(0) for each in groups]
    return mean, torch.stack(moments).mean(0) + 1e-6 * identity(means)
