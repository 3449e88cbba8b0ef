"""The weights that best explain smoothed states."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.learning.banded import ChainPosterior
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.features import Features, factors
from mf_scale.dynamics.model.observed import SHIFT
from mf_scale.dynamics.model.state_space import Linearised, StateSpace
from mf_scale.ridge.algebra import identity
from mf_scale.ridge.evidence import Posterior, maximise_evidence, precision_factor, weights_of
from mf_scale.runtime.blocks import spans

_LEAST_RESOLVED = 0.55  # With less, a step of the weights could overshoot by more than its length.
DAMPING = 0.05  # No error counts as less resolved than this.
_THINNING = 4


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
    def of(cls, model: StateSpace, chains: Chains, found: Residuals) -> "Sums":
        near, features, d = found.near, model.dynamics.features, model.dynamics.layout.moving
        near = near._replace(weights=chains.log.weighed(near.weights))
        rows, (raw, *moved) = near.rows, near.raws
        own = factors(rows.before, rows.taken, features.quadratics)[:, :, None]
        # A feature's product with an error has the mean of the two, plus their covariance.
        shifted = found.joint * near.weights[:, None] / SHIFT
        pulls = [near.errors * near.weights - shifted.sum(1), *shifted.unbind(1)]
        terms = zip(near.raws, pulls, strict=True)
        table = sum(each.T @ (own * pull[:, None]).flatten(1) for each, pull in terms)
        table = (features.whitening.T @ table).unflatten(1, (own.shape[1], -1))
        resolved = (found.resolved * near.weights).sum(0) / near.weights.sum(0)
        # What the sample explains of a reward is still noise in its mean.
        explained = (near.surprises @ model.on_sample).square() * found.near.weights[:, d]
        certain = resolved.clone()
        certain[d] /= 1 + explained.mean()
        grams = weighted_grams(features.of(raw, own[:, :, 0]), near.weights)
        # One random error for each of a few rows is enough, as the spreads only set the step's length.
        few = slice(None, None, _THINNING)
        signs = raw.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], (len(raw[few]), 1, d)))
        errors = (torch.linalg.cholesky_ex(found.covariances[few])[0] * signs).sum(2) / SHIFT
        slopes = torch.stack([each[few] - raw[few] for each in moved], dim=2)
        blur = (slopes * errors[:, None]).sum(2)
        spreads = weighted_grams(features.of(blur, own[few, :, 0]), _THINNING * near.weights[few])
        lasting = torch.full_like(resolved, 1 - float(chains.is_first.double().mean()))
        # Nothing pins down a hidden cause's slow changes.
        lasting[model.dynamics.layout.seen : d] = 0
        scores = table[features.places, features.factors].T
        return cls(grams, spreads, scores, resolved, certain, lasting, features)

    def equations(self, model: StateSpace) -> tuple[Tensor, Tensor]:
        """Both sides of those whose solution is a cautious Newton step from the model's weights."""
        left = self._information(self.resolved.clamp_min(_LEAST_RESOLVED)) + self.spreads
        weights = weights_of(model.dynamics.posteriors).T
        return left, (left * weights[:, None]).sum(2) + self.scores

    def revealed(self, model: StateSpace) -> list[Posterior]:
        """The model's posteriors, with only the information that the log reveals."""
        numbers, grams = (
            self.features.numbers,
            self._information(self.certain.clamp_min(DAMPING / 2)),
        )
        return [
            fit._replace(lower=precision_factor(gram, fit.priors[numbers]))
            for fit, gram in zip(model.dynamics.posteriors, grams, strict=True)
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


def weighted_grams(design: Tensor, weights: Tensor) -> Tensor:
    """One for each column of `weights`."""
    weights, width = weights.T.contiguous()[:, None], design.shape[1]
    lower = design.new_zeros(len(weights), width, width)
    for rows in spans(width, 32):  # One triangle is half the work.
        lower[:, rows, : rows.stop] = (design.T[rows] * weights) @ design[:, : rows.stop]
    return lower.tril() + lower.tril(-1).mT


def with_weights(
    model: StateSpace, information: Tensor, moments: Tensor, steps: int = 2
) -> StateSpace:
    """Solves the normal equations, and updates the blocks' priors."""
    dynamics, variances = model.dynamics, model.dynamics.targets(model.dynamics.sample).var(0)
    numbers, targets = (
        dynamics.features.numbers,
        (information, moments, variances, dynamics.posteriors),
    )
    fits = [
        maximise_evidence(gram, moment, numbers, steps, variance, priors=fit.priors)
        for gram, moment, variance, fit in zip(*targets, strict=True)
    ]
    return replace(model, dynamics=replace(dynamics, posteriors=fits))
