"""The states behind a log, given the agents, the rewards and the operator's actions."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.learning.banded import ChainPosterior
from mf_scale.dynamics.learning.independent import SamplingErrors
from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.observed import SHIFT
from mf_scale.dynamics.model.state_space import Linearised, StateSpace
from mf_scale.ridge.algebra import identity


class Smoothed(NamedTuple):
    """`likelihood` is that of the agents and the rewards, and `of_actions` the operator's."""

    path: ChainPosterior
    likelihood: float
    of_actions: float
    model: StateSpace


def _start_means(model: StateSpace, chains: Chains, near: Linearised) -> Tensor:
    """The prior mean of each first state. In short chains it is bent, to give the right mean error."""
    mean = model.start[0]
    if not chains.are_short:
        return mean
    found = SamplingErrors.of(model, chains, near, chains.is_first)
    bends = torch.linalg.solve(found.gains, found.bends)
    return mean - pad(bends, (0, len(mean) - bends.shape[1], 0, len(chains.starts) - len(bends)))


def _curvature_pull(model: StateSpace, near: Linearised, covariances: Tensor) -> Tensor:
    """From the mode toward the mean. A curved reward draws the mode to where its slope is steep."""
    states, d = near.rows.before, covariances.shape[1]
    roots = near.weights[:, d, None].sqrt()
    steps = roots * (covariances * near.loadings[:, None]).sum(2)
    moved = states + pad(steps, (0, states.shape[1] - d))
    reward = replace(model.dynamics.surface, table=model.dynamics.surface.table[:, :, d, None])
    value, *shifted = (
        reward(moved + each, near.rows.taken)[:, 0] for each in (0.0, *SHIFT * identity(states)[:d])
    )
    return roots * (near.slopes - (torch.stack(shifted, dim=1) - value[:, None]) / SHIFT)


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
    precisions = gaussian(model.noise.covariance, 1 / near.deviations, errors)
    add(slice(None), precisions, errors, every[:k])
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
    if not chains.are_short:
        pull = _curvature_pull(model, near, path.covariances[at])
        if heed := operator.deliberation(rows):
            scores, information = (heed * each for each in operator.evidence(rows, looks))
            # With this factor the states move by as much as their covariance shrinks.
            pull += scores * (1 + (path.covariances[at] * information).sum((1, 2))).sqrt()[:, None]
            diagonal[at] += information
        path = ChainPosterior.of(diagonal, below, torch.zeros_like(pulls).index_copy_(0, at, pull))
        means = means + path.means
    of_actions = float((operator.chances(rows.before, looks) * rows.region).sum(1).log().sum())
    return Smoothed(
        path._replace(means=means), likelihood, of_actions, replace(model, operator=operator)
    )
