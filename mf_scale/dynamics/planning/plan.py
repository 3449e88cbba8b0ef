"""Adjusts the fitted rewards for what the log leaves uncertain, and estimates the policy's loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.pessimism import remoteness
from mf_scale.dynamics.learning.learn import Learned
from mf_scale.dynamics.learning.reading import Units
from mf_scale.dynamics.model.observed import SAMPLE, Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.planning.anchors import AnchorProblem, Backups
from mf_scale.dynamics.planning.caution import Habits
from mf_scale.dynamics.planning.filtering import Filter
from mf_scale.dynamics.planning.forgetting import averaging
from mf_scale.dynamics.planning.loss import Forecast, PosteriorDraws
from mf_scale.fqi.problem import IterationOptions
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored

_DRAWS, _PROBES = 32, slice(1024)
_UNCERTAINTY_COST = 0.1  # Of a step, per unit of pessimism and in its own deviations.
_INSIDE_QUANTILE = 0.97
_SETTLING_STEPS = 12
_LEAST_GAIN = 0.01  # A filter must take this much variance off the coordinates.


@stored()
class Plan(NamedTuple):
    """What Q-iteration needs, in the units of the logged rewards.

    Attributes:
        problem: it has the adjusted rewards.
        scatter: the deviation of a logged Bellman target.
        noise: the total variance of the sampling noise that is drawn afresh at each step.
        logged: the states of a sample of the rows.
        filter: for a policy with memory.
    """

    problem: AnchorProblem
    scatter: float
    noise: float
    logged: Tensor
    filter: Filter | None


@stored()
class Review(NamedTuple):
    """`averaging` is (M, M), and turns Q at the anchors into that of their populations alone."""

    forecast: Forecast
    averaging: Tensor


def make_plan(
    learned: Learned,
    starts: Tensor,
    options: IterationOptions,
    pessimism: float,
    units: Units,
    seed: int,
) -> tuple[Plan, Callable[[], Review]]:
    """The plan, and a function that reviews it for runs from the `starts`. The rows are shuffled."""
    model, log, _, clues = learned
    dynamics, sample = model.dynamics, log.take(SAMPLE)
    problem = AnchorProblem.of(log, dynamics, options.gamma, model.has_narrow_log)
    q, pairs = problem.optimal_q(problem.rewards), log.design.at_each(problem.anchors)
    reached = dynamics(*pairs).draws.mean(0)
    step_errors = _step_errors(problem, dynamics, dynamics.features(*pairs), q, reached, seed)
    errors = problem.policy_q(problem.greedy(q), step_errors)
    errors = errors - errors.mean(1, keepdim=True)

    assert model.operator is not None
    habits = Habits(problem, model.operator, sample)
    trust = habits.trust(q, errors)
    lean = habits.lean(trust, q, errors, leaving(problem.anchors, sample, seed))
    leaned = problem.rewards + pessimism * lean
    leaned_q = problem.optimal_q(leaned, q)
    leaves = leaving(reached, sample, seed).view_as(q)
    deviations = step_errors.square().mean(2).sqrt()
    unusual = (deviations - deviations.amin(1).quantile(0.5)).clamp_min(0)
    rewards = leaned - pessimism * (_UNCERTAINTY_COST * unusual + habits.wariness * leaves)
    quota = habits.quota(q, clues, trust, pessimism * units.scale)
    rewards, cautious_q = habits.upheld(rewards, leaned_q, quota, pessimism)

    tracker, noise = Filter.of(model, problem.metric), model.noise.covariance
    is_partial = bool(log.layout.lags or log.layout.hidden)
    settled = _settled_noise(tracker, sample) if is_partial or model.has_runs else noise
    filters = is_partial or bool((noise - settled).trace() > _LEAST_GAIN)
    # Near a deadline, slow benefits no longer count.
    if model.has_runs and not options.horizon and quota.binds(sample.before):
        tracker = replace(tracker, quota=quota)

    def review() -> Review:
        # The filter trusts the model, so only half of what it takes off the noise is counted.
        unknown, seen = settled.clone(), slice(len(noise))
        unknown[seen, seen] = (settled[seen, seen] + noise) / 2
        draws = PosteriorDraws(problem, leaned_q, errors, leaves, problem.shares(starts))
        weights = averaging(problem, cautious_q, model, starts, seed) if filters else identity(q.T)
        return Review(draws.forecast(cautious_q, unknown, habits.chances, trust), weights)

    scatter = float(Backups.of(log.take(_PROBES), dynamics, problem, q).errors.std())
    plan = Plan(
        problem=replace(problem, rewards=units.origin + units.scale * rewards),
        scatter=max(units.scale * scatter, 1e-300),
        noise=float(noise.trace()),
        logged=sample.before,
        filter=tracker if filters or tracker.quota else None,
    )
    return plan, review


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
