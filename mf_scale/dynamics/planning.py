"""Adjusts the fitted rewards for what the log leaves uncertain, and estimates the policy's loss."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.pessimism import remoteness
from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.behaviour import leaning, reliability
from mf_scale.dynamics.check import Backups
from mf_scale.dynamics.loss import Forecast, Worlds
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import SAMPLE, Observed
from mf_scale.storage.records import stored

_DRAWS, _PROBES = 32, slice(1024)
# Per unit of pessimism: the lean in deviations of the gap between actions, the cost of a step in
# its own deviations, and the cost of leaving the log in deviations of the reward.
_LEAN, _UNCERTAINTY_COST, _LEAVING_COST = 1 / 3, 0.1, 0.1
_TRUST_POWER = 3  # An operator who is sometimes clearly wrong is probably wrong in close calls too.
_INSIDE_QUANTILE = 0.97


@stored()
class Plan(NamedTuple):
    """`problem` has the adjusted rewards. `scatter` is the deviation of a logged Bellman target."""

    problem: AnchorProblem
    forecast: Forecast
    scatter: float


def make_plan(
    log: Observed, dynamics: Dynamics, starts: Tensor, gamma: float, pessimism: float, seed: int
) -> Plan:
    """`starts` are the coordinates from which the loss is counted."""
    sample, problem = log.take(SAMPLE), AnchorProblem.of(log, dynamics, gamma)
    q, pairs = problem.optimal_q(problem.rewards), log.design.at_each(problem.anchors)
    reached = dynamics(*pairs).draws.mean(0)

    step_errors = _step_errors(problem, dynamics, dynamics.features(*pairs), q, reached, seed)
    errors = problem.policy_q(problem.greedy(q), step_errors)
    errors = errors - errors.mean(1, keepdim=True)
    gap_deviations = (
        2 * errors.square().mean(2).sum(1, keepdim=True) / max(log.actions - 1, 1)
    ).sqrt()

    leaned, leaned_q, trust = problem.rewards, q, 0.0
    chances, regions = sample.region.mean(0)[None], log.design.regions
    if dynamics.operator:
        chances = dynamics.operator.chances(dynamics.features.raw(problem.anchors))
        is_best = torch.stack([problem.greedy(q + each) for each in errors.unbind(2)]).mean(0)
        # The operator must hold up both where the log is dense and over its whole range.
        weightings = problem.shares(sample.before), torch.ones_like(q[:, 0])
        trust = (
            min(reliability(chances, is_best @ regions, each) for each in weightings)
            ** _TRUST_POWER
        )
        leaned = leaned + pessimism * _LEAN * gap_deviations * (leaning(chances, trust) @ regions.T)
        leaned_q = problem.optimal_q(leaned)

    leaves = leaving(reached, sample, seed).view_as(q)
    deviations = step_errors.square().mean(2).sqrt()
    unusual = (deviations - deviations.amin(1).quantile(0.5)).clamp_min(0)
    rewards = leaned - pessimism * (_UNCERTAINTY_COST * unusual + _LEAVING_COST * leaves)

    worlds = Worlds(problem, leaned_q, errors, leaves, problem.shares(starts))
    forecast = worlds.forecast(problem.optimal_q(rewards), dynamics.noise, chances, trust)
    scatter = float(Backups.of(log.take(_PROBES), dynamics, problem, q).errors.std())
    return Plan(replace(problem, rewards=rewards), forecast, scatter)


def leaving(reached: Tensor, sample: Observed, seed: int) -> Tensor:
    """How far each point lies outside the log, from 0 to 1."""
    return remoteness(reached, sample.before, _INSIDE_QUANTILE, seed)


def _step_errors(
    problem: AnchorProblem,
    dynamics: Dynamics,
    design: Tensor,
    q: Tensor,
    reached: Tensor,
    seed: int,
) -> Tensor:
    """(M, A, draws) how posterior draws of one step would change Q, to first order."""
    slopes = problem.slopes(problem.best(q)[:, None], reached)
    rng, errors = np.random.default_rng([seed, 13]), q.new_zeros(q.numel(), _DRAWS)
    for slope, posterior in zip(slopes, dynamics.posteriors, strict=False):
        normal = design.new_tensor(rng.standard_normal((design.shape[1], _DRAWS)))
        errors += slope * (design @ posterior.deviations(normal))
    return errors.view(*q.shape, _DRAWS)
