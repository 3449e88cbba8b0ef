"""The states behind a log, given the agents, the rewards and the operator's actions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.algebra import identity
from mf_scale.dynamics.banded import ChainPosterior
from mf_scale.dynamics.behaviour import LoggingPolicy
from mf_scale.dynamics.chains import Chains
from mf_scale.dynamics.features import factors
from mf_scale.dynamics.local_noise import LocalNoise
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.bumps import with_bumps

_MANY_STARTS, _START_RIDGE = 0.3, 10.0  # With fewer, their spread hardly matters.
SHIFT = 1e-4  # For derivatives by finite differences.
_LEAST_REWARD_NOISE = 0.75  # Of the variance that sampling noise gives it. Slopes are never exact.


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Dynamics, and the three looks at their state.

    Attributes:
        start: the mean and the covariance of the moving columns where a chain begins.
        on_sample: the shares of a reward that follow the agents logged before and after the step,
            and not the true state.
    """

    dynamics: Dynamics
    noise: LocalNoise
    start: tuple[Tensor, Tensor]
    on_sample: Tensor
    operator: LoggingPolicy | None = None


class Linearised(NamedTuple):
    """The model around some states. Each row's errors are those of its steps, reward and ending.

    Attributes:
        causes: the states as the agents show them, on which the variances depend.
        raws: the raw features there, and after a small shift in each of the d moving columns.
        errors, variances: (n, targets).
        weights: (n, targets) one over the variances. A step that ends its episode has none.
        transitions: (n, d, d) how the next state changes with this one.
        slopes: (n, d) how the reward does.
        surprises: (n, 2) what the agents before and after the step would add to the reward.
        loadings: (n, d) how the reward changes with the state, while the agents stay as logged.
        deviations: (nodes, k) those of the sampling noise, over the typical ones.
    """

    rows: Observed
    causes: Tensor
    raws: list[Tensor]
    errors: Tensor
    variances: Tensor
    weights: Tensor
    transitions: Tensor
    slopes: Tensor
    surprises: Tensor
    loadings: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, model: StateSpace, chains: Chains, means: Tensor) -> "Linearised":
        dynamics, surface = model.dynamics, model.dynamics.surface
        rows, k, d = chains.states(dynamics.layout, means), dynamics.layout.seen, means.shape[1]
        states, taken, at = rows.before, rows.taken, chains.at
        shifts = SHIFT * identity(states)[:d]
        raws = [with_bumps(states + each, surface.quadratics) for each in (0.0, *shifts)]
        own = factors(states, taken, surface.quadratics)
        values, *moved = (surface.of(each, own) for each in raws)
        slopes = (torch.stack(moved, dim=2) - values[:, :, None]) / SHIFT
        errors, of_reward = dynamics.targets(rows) - values, slopes[:, d]

        off = chains.seen - means[:, :k]
        shown = off[at], (off[at + 1] + errors[:, :k]) * rows.continues[:, None]
        surprises = (torch.stack(shown, dim=1) * of_reward[:, None, :k]).sum(2)
        errors[:, d] -= surprises @ model.on_sample
        loadings = of_reward.clone()
        loadings[:, :k] *= 1 - model.on_sample.sum()

        # A weight that had seen the error it weighs would bias the fit, so none looks ahead.
        causes = torch.cat([chains.seen[at], states[:, k:]], dim=1)
        expected = chains.seen.index_copy(0, at + 1, causes[:, :k] + values[:, :k])
        deviations = model.noise.deviations(expected, chains.at_nodes(*chains.sizes.T))
        variances, scaled = (
            dynamics.scatter.variances(causes, taken),
            deviations[at] * of_reward[:, :k],
        )
        blur = ((scaled @ model.noise.covariance) * scaled).sum(1)
        variances[:, d].clamp_min_(_LEAST_REWARD_NOISE * blur)
        weights = 1 / variances
        weights[:, :d] *= rows.continues[:, None]
        transitions = slopes[:, :d] + identity(means)
        scatter = errors, variances, weights
        return cls(
            rows, causes, raws, *scatter, transitions, of_reward, surprises, loadings, deviations
        )


class Smoothed(NamedTuple):
    """`likelihood` is that of the agents and the rewards, and `of_actions` the operator's."""

    path: ChainPosterior
    likelihood: float
    of_actions: float
    model: StateSpace


def _start_means(model: StateSpace, chains: Chains, near: Linearised) -> Tensor:
    """The prior mean of each first state, bent so that it gives the right mean of the sampling error.

    That mean depends on how the first states are spread, which is seldom as a Gaussian. Score
    matching finds it: the mean of f(x) times the error is that of its covariance times f's gradient.
    """
    (mean, spread), features = model.start, model.dynamics.features
    if chains.is_first.double().mean() < _MANY_STARTS:
        return mean
    seen, k = chains.seen[chains.starts], chains.seen.shape[1]
    rows = chains.is_first.nonzero()[:, 0]
    points = torch.cat([seen[: len(rows)], 0 * near.rows.before[rows, k:]], dim=1)
    raw, *moved = (
        with_bumps(points + each, features.quadratics)
        for each in (0.0, *SHIFT * identity(points)[:k])
    )
    scales = model.noise.deviations(points, chains.sizes[rows, 0])
    noise = model.noise.covariance * scales[:, :, None] * scales[:, None]
    gains = noise @ torch.linalg.inv(spread[:k, :k] + model.noise.covariance)
    gaussian = (gains * (points[:, None, :k] - mean[:k])).sum(2)
    moments = sum((each - raw).T @ own for each, own in zip(moved, noise.unbind(1), strict=True))
    moments = features.whitening.T @ (moments / SHIFT - raw.T @ gaussian)
    shared = raw @ features.whitening
    more = shared @ torch.linalg.solve(shared.T @ shared + _START_RIDGE * identity(shared), moments)
    shifts = torch.linalg.solve(gains, more)
    return mean - pad(shifts, (0, len(mean) - k, 0, len(seen) - len(rows)))


def smooth(model: StateSpace, chains: Chains, means: Tensor, refits: bool = True) -> Smoothed:
    """One Gauss-Newton step from these means of the nodes' moving columns."""
    near, at, d = Linearised.of(model, chains, means), chains.at, means.shape[1]
    diagonal, pulls = means.new_zeros(len(means), d, d), torch.zeros_like(means)
    doubled = means.new_zeros(())  # Twice the log likelihood.

    def add(nodes: Tensor | slice, precisions: Tensor, errors: Tensor, loadings: Tensor) -> None:
        """A Gaussian look: errors = loadings @ (state - means) + noise."""
        weighted = loadings.mT @ precisions
        diagonal[nodes] += weighted @ loadings
        pulls[nodes] += (weighted * errors[:, None]).sum(2)

    def gaussian(covariance: Tensor, scales: Tensor, errors: Tensor) -> Tensor:
        """The precisions of looks whose deviations are divided by `scales`. Zeros mean no look."""
        precisions = torch.linalg.inv(covariance) * scales[:, :, None] * scales[:, None]
        logs = 2 * scales.log().sum(1) - covariance.logdet()
        squares = ((precisions * errors[:, None]).sum(2) * errors).sum(1)
        doubled.add_((logs - squares)[scales[:, 0] > 0].sum())
        return precisions

    every, shocks, k = identity(means), model.dynamics.shocks, chains.seen.shape[1]
    errors = chains.seen - means[:, :k]
    add(
        slice(None),
        gaussian(model.noise.covariance, 1 / near.deviations, errors),
        errors,
        every[:k],
    )
    errors = _start_means(model, chains, near) - means[chains.starts]
    add(chains.starts, gaussian(model.start[1], torch.ones_like(errors), errors), errors, every)
    errors, scales = near.errors[:, d, None], near.weights[:, d, None].sqrt()
    add(at, gaussian(every[:1, :1], scales, errors), errors, near.loadings[:, None])
    errors = near.errors[:, :d]
    precisions = gaussian(shocks, (near.weights[:, :d] * shocks.diagonal()).sqrt(), errors)
    add(at, precisions, errors, near.transitions)
    add(at + 1, precisions, errors, -every)
    below = torch.zeros_like(diagonal).index_copy_(0, at, -precisions @ near.transitions)
    path = ChainPosterior.of(diagonal, below, pulls)
    likelihood = (float(doubled + (pulls * path.means).sum()) - path.log_determinant) / 2

    # The operator is fitted to what the other looks say, so that it cannot feed on its own guesses.
    means = means + path.means
    rows = chains.states(model.dynamics.layout, means)
    looks = torch.cat([chains.seen[at], chains.seen[at - (~chains.is_first).long()]], dim=1)
    earlier = pad(rows.design.lasting, (0, 0, 0, 1))[chains.past[:, model.dynamics.layout.lags :]]
    looks = torch.cat([looks, (earlier - earlier.mean(0)).flatten(1)], dim=1)
    operator = model.operator
    if refits or operator is None:
        operator = LoggingPolicy.fit(rows, looks, operator)
    if heed := operator.deliberation(rows):
        scores, information = (heed * each for each in operator.evidence(rows, looks))
        # With this factor the states move by as much as their covariance shrinks.
        scores *= (1 + (path.covariances[at] * information).sum((1, 2))).sqrt()[:, None]
        diagonal[at] += information
        path = ChainPosterior.of(
            diagonal, below, torch.zeros_like(pulls).index_copy_(0, at, scores)
        )
        means = means + path.means
    of_actions = float((operator.chances(rows.before, looks) * rows.region).sum(1).log().sum())
    return Smoothed(
        path._replace(means=means), likelihood, of_actions, replace(model, operator=operator)
    )
