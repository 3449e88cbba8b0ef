"""Turns a problem's transitions into the rows that the dynamics are fitted to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.habit import Habit
from mf_scale.coverage.weights import weights_of_pairs
from mf_scale.dynamics.learning.learn import Learned, learn
from mf_scale.dynamics.model.chains import Chains, are_first
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import Design, Layout, Observed
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.latent import LatentView
from mf_scale.fqi.problem import Problem
from mf_scale.ridge.pairs import Pairs


class Units(NamedTuple):
    """A reward is origin + scale times the one that the dynamics are fitted to."""

    origin: float
    scale: float


def reward_units(problem: Problem) -> Units:
    rewards = problem.steps.reward
    # If episodes can end, a shift of the rewards changes the best policy.
    origin = 0.0 if problem.steps.terminal.any() else float(rewards.mean())
    return Units(origin, float(np.sqrt(np.square(rewards - origin).mean())) or 1.0)


def observed(problem: Problem, rows: np.ndarray, units: Units) -> Observed:
    """Those rows, still without any coordinates."""
    steps, design = problem.steps.take(rows), Design.of(problem.action_set)
    rewards = torch.from_numpy((steps.reward - units.origin) / units.scale)
    action, ends = problem.actions.cpu()[rows], torch.from_numpy(steps.terminal)
    allowed = ends.new_ones(len(rows), len(problem.labels))
    if problem.next_allowed is not None:
        allowed = problem.next_allowed.cpu()[rows] | ends[:, None]
    none = rewards.new_empty(len(rows), 0)
    return Observed(none, none, action, rewards, (~ends).to(rewards), allowed, none[:0], design)


def fit_dynamics(
    problem: Problem,
    view: LatentView,
    before: Tensor,
    after: Tensor,
    sizes: np.ndarray,
    rows: np.ndarray,
    timeline: Timeline,
    seed: int,
) -> Iterator[Learned]:
    """`before` and `after` are all transitions' coordinates. Each model has the distinct `rows`."""
    steps, places = problem.steps, np.full(len(problem.steps), -1)
    places[rows] = np.arange(len(rows))
    is_kept = places[timeline.order] >= 0
    order, is_cut = timeline.order[is_kept], torch.from_numpy(timeline.is_cut[is_kept])
    agents = before.new_tensor(sizes[np.column_stack([steps.state, steps.reached()])[order]])
    noise, seen = LocalNoise.of(view, agents), len(view.errors)
    log = replace(
        observed(problem, order, reward_units(problem)),
        before=before[order],
        after=after[order],
        noise=noise.covariance,
        layout=Layout(seen, context=view.width - seen),
    )
    if steps.propensity is not None:
        pairs, actions = Pairs(log.before, log.action), problem.action_set
        habit = Habit.fit(pairs, actions.in_region, seed)
        weights = weights_of_pairs(pairs, steps.propensity[order], actions, habit, seed)
        log = replace(log, weights=weights)
    chains = Chains.of(
        log, are_first(log.before, log.after, steps.terminal[order]) | is_cut, agents
    )
    for learned in learn(chains, noise, seed, problem.actions.device):
        yield learned.take(torch.from_numpy(places[order].argsort()))
