"""Adjusts the fitted rewards for what the log leaves uncertain, and estimates the policy's loss."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.pessimism import remoteness
from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.caution import Habits
from mf_scale.dynamics.check import Backups
from mf_scale.dynamics.filtering import Filter
from mf_scale.dynamics.forgetting import averaging
from mf_scale.dynamics.learning import Learned
from mf_scale.dynamics.loss import Forecast, PosteriorDraws
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import SAMPLE, Observed
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored

_DRAWS, _PROBES = 32, slice(1024)
_UNCERTAINTY_COST = 0.1  # Of a step, per unit of pessimism and in its own deviations.
_INSIDE_QUANTILE = 0.97
_SETTLING_STEPS = 12
_LEAST_GAIN = 0.01  # A filter must take this much variance off the coordinates.


@stored()
class Tracking(NamedTuple):
    """For a policy with memory.

    Attributes:
        logged: the states of a sample of the rows.
        averaging: (M, M) turns Q at the anchors into that of their populations alone.
    """

    filter: Filter
    logged: Tensor
    averaging: Tensor | None


@stored()
class Plan(NamedTuple):
    """`problem` has the adjusted rewards. `scatter` is the deviation of a logged Bellman target.

    `noise` is the total variance of the sampling noise that is drawn afresh at each step.
    """

    problem: AnchorProblem
    forecast: Forecast | None
    scatter: float
    tracking: Tracking | None
    noise: float


def make_plan(
    learned: Learned,
    starts: Tensor | None,
    gamma: float,
    pessimism: float,
    is_endless: bool,
    seed: int,
) -> Plan:
    """The rows are in random order. The forecast and the averaging need `starts`, where runs begin."""
    model, log, _, clues = learned
    dynamics, operator = model.dynamics, model.operator
    assert operator is not None
    sample, problem = log.take(SAMPLE), AnchorProblem.of(log, dynamics, gamma, model.has_narrow_log)
    q, pairs = problem.optimal_q(problem.rewards), log.design.at_each(problem.anchors)
    reached = dynamics(*pairs).draws.mean(0)

    step_errors = _step_errors(problem, dynamics, dynamics.features(*pairs), q, reached, seed)
    errors = problem.policy_q(problem.greedy(q), step_errors)
    errors = errors - errors.mean(1, keepdim=True)

    habits = Habits(problem, operator, sample)
    trust = habits.trust(q, errors)
    lean = habits.lean(trust, q, errors, leaving(problem.anchors, sample, seed))
    leaned = problem.rewards + pessimism * lean
    leaned_q = problem.optimal_q(leaned, q)
    leaves = leaving(reached, sample, seed).view_as(q)
    deviations = step_errors.square().mean(2).sqrt()
    unusual = (deviations - deviations.amin(1).quantile(0.5)).clamp_min(0)
    rewards = leaned - pessimism * (_UNCERTAINTY_COST * unusual + habits.wariness * leaves)
    quota = habits.quota(q, clues, trust, pessimism)
    rewards, cautious_q = habits.upheld(rewards, leaned_q, quota, pessimism)

    tracker, tracking, forecast = Filter.of(model, problem.metric), None, None
    noise, layout = model.noise.covariance.clone(), dynamics.layout
    if (is_partial := layout.lags or layout.hidden) or model.has_runs:
        noise = _settled_noise(tracker, sample)
    # Near a deadline, slow benefits no longer count.
    if model.has_runs and is_endless and quota.binds(sample.before):
        tracker = replace(tracker, quota=quota)
    if is_partial or (model.noise.covariance - noise).trace() > _LEAST_GAIN:
        weights = None if starts is None else averaging(problem, cautious_q, model, starts, seed)
        tracking = Tracking(tracker, sample.before, weights)
    elif tracker.quota:
        tracking = Tracking(tracker, sample.before, None if starts is None else identity(q.T))
    # The filter trusts the model, so only half of what it takes off the noise is counted.
    seen = slice(layout.seen)
    noise[seen, seen] = (noise[seen, seen] + model.noise.covariance) / 2
    if starts is not None:
        worlds = PosteriorDraws(problem, leaned_q, errors, leaves, problem.shares(starts))
        forecast = worlds.forecast(cautious_q, noise, habits.chances, trust)
    scatter = float(Backups.of(log.take(_PROBES), dynamics, problem, q).errors.std())
    return Plan(
        replace(problem, rewards=rewards),
        forecast,
        scatter,
        tracking,
        float(model.noise.covariance.trace()),
    )


def _settled_noise(tracker: Filter, sample: Observed) -> Tensor:
    """The covariance of the filter's error, once it has run for a while."""
    rows = sample.take(slice(64))
    beliefs, seen = (
        rows.before.new_zeros(len(rows), tracker.width),
        rows.layout.visible(rows.before),
    )
    sizes = seen.new_full((len(rows),), tracker.noise.agents)
    for _ in range(_SETTLING_STEPS):
        beliefs = tracker(beliefs, seen, sizes, rows.action)
    return tracker.covariances(beliefs).mean(0)


def leaving(reached: Tensor, sample: Observed, seed: int) -> Tensor:
    """How far each point lies outside the log, from 0 to 1."""
    present, hidden = slice(sample.layout.present), slice(sample.layout.seen, sample.layout.moving)
    logged, scales = sample.before[:, present], torch.ones_like(reached[0, present])
    scales[hidden] = logged.std(0)[hidden] + 1e-9  # A hidden cause has no scale of its own.
    return remoteness(reached[:, present] / scales, logged / scales, _INSIDE_QUANTILE, seed)


def _step_errors(
    problem: AnchorProblem,
    dynamics: Dynamics,
    design: Tensor,
    q: Tensor,
    reached: Tensor,
    seed: int,
) -> Tensor:
    """(M, A, draws) how posterior draws of one step would change Q, to first order."""
    slopes = problem.slopes(problem.best(q)[:, None], reached, dynamics.layout.moving)
    rng, errors = np.random.default_rng([seed, 13]), q.new_zeros(q.numel(), _DRAWS)
    for slope, posterior in zip(slopes, dynamics.posteriors, strict=False):
        normal = design.new_tensor(rng.standard_normal((design.shape[1], _DRAWS)))
        errors += slope * (design @ posterior.deviations(normal))
    return errors.view(*q.shape, _DRAWS)
