"""The stages of fitted dynamics, on coordinates whose true law is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from mf_scale.data.actions import ActionSet
from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.behaviour import reliability
from mf_scale.dynamics.check import check
from mf_scale.dynamics.coordinates import find_coordinates
from mf_scale.dynamics.equations import Equations
from mf_scale.dynamics.features import Features
from mf_scale.dynamics.freshness import Successions
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import Design, Observed

PUSH, SHOCK = 0.3, 0.2


def observed(before, after, actions, rewards, noise, continues=None):
    before, after, rewards = map(torch.tensor, (before, after, rewards))
    taken = torch.eye(2).double()[actions]
    continues = torch.ones_like(rewards) if continues is None else torch.tensor(continues).double()
    covariance = noise**2 * torch.eye(before.shape[1]).double()
    return Observed(
        before,
        after,
        taken.argmax(1),
        rewards,
        continues,
        taken > -1,
        covariance,
        Design.of(ActionSet(np.arange(taken.shape[1]))),
    )


def walk(noise, explore=1.0, is_followed=False, count=4000, seed=0):
    """x' = 0.9 x ± PUSH, seen with `noise`. The operator sees x itself, and pushes toward 0."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    actions = np.where(rng.random(count) < explore, rng.integers(2, size=count), x < 0)
    y = 0.9 * x + PUSH * (2 * actions - 1) + SHOCK * rng.normal(size=count)
    errors = noise * rng.normal(size=(2, count))
    seen = x + errors[0], y + errors[0 if is_followed else 1]
    return observed(seen[0][:, None], seen[1][:, None], actions, -(x**2), noise)


def fitted(log, successions=None):
    """With the same noise everywhere, which is the first of the four weights."""
    return Dynamics.fit(
        log, torch.cat([log.noise, torch.zeros(3, 1).double()]), successions=successions
    )


def verdict(log, *others):
    return check(log, Dynamics.rough(log, len(log)), torch.cat([log.before, *others], dim=1), 0.9)


def steps(dynamics, x):
    points = torch.full((2, 1), x).double()
    return dynamics(points, torch.eye(2).double()).draws.mean(0)[:, 0] - x


@pytest.mark.parametrize("seed", range(3))
def test_an_operator_who_sees_through_the_noise_does_not_bias_an_actions_effect(seed):
    log = walk(noise=0.3, explore=0.1, seed=seed)
    naive = fitted(replace(log, noise=1e-9 * log.noise))
    assert steps(fitted(log), 0.0).diff() == pytest.approx(2 * PUSH, abs=0.08)
    assert steps(naive, 0.0).diff() < 2 * PUSH - 0.2


@pytest.mark.parametrize("acts_on_sample", [True, False])
def test_an_actions_effect_is_right_whatever_the_operator_saw(acts_on_sample):
    rng, x, rows = np.random.default_rng(0), 0.0, []
    for error, shock, explores, coin in zip(
        *rng.normal(size=(2, 8001)), rng.random(8001) < 0.3, rng.integers(2, size=8001), strict=True
    ):
        seen = x + 0.15 * error
        up = int(coin if explores else (seen if acts_on_sample else x) < 0)
        rows.append((seen, up, -(x**2)))
        x = x + PUSH * (2 * up - 1) + SHOCK * shock
    seen, actions, rewards = map(np.array, zip(*rows, strict=True))
    log = observed(seen[:-1, None], seen[1:, None], actions[:-1], rewards[:-1], 0.15)
    pairs = Successions.of(log.take(slice(-1)), log.take(slice(1, None)))
    assert steps(fitted(log, pairs), 0.0).diff() == pytest.approx(2 * PUSH, abs=0.04)
    if acts_on_sample:  # Without the order of the rows, it is taken to have seen the truth.
        assert steps(fitted(log), 0.0).diff() > 2 * PUSH + 0.06


def test_sampling_noise_is_taken_for_neither_a_pull_to_the_mean_nor_a_shock():
    dynamics = fitted(walk(noise=0.4, count=20_000))
    assert steps(dynamics, 1.0).mean() == pytest.approx(-0.1, abs=0.03)  # The plain fit has -0.22.
    assert dynamics.shocks.sqrt() == pytest.approx(SHOCK, abs=0.05)


def test_agents_who_are_followed_are_not_corrected_for_noise_that_cancels():
    assert steps(fitted(walk(0.6, is_followed=True)), 1.0).mean() == pytest.approx(-0.07, abs=0.03)


def test_the_chance_of_ending_is_learned():
    log = walk(noise=0.01)
    chances = torch.sigmoid(2 - log.before[:, 0])
    draws = torch.tensor(np.random.default_rng(1).random(len(log)))
    dynamics = fitted(replace(log, continues=(draws < chances).double()))
    found = dynamics(log.before, log.taken).continues
    assert (found - chances).abs().mean() < 0.02


def test_planning_on_anchors_matches_value_iteration_on_a_fine_grid():
    grid, (nodes, weights) = np.linspace(-6, 6, 601), np.polynomial.hermite_e.hermegauss(15)
    reached = 0.9 * grid[:, None, None] + np.array([[-PUSH], [PUSH]]) + SHOCK * nodes
    q = np.zeros((601, 2))
    for _ in range(200):
        q = 0.9 * np.interp(reached, grid, q.max(1)) @ weights / weights.sum() - grid[:, None] ** 2
    log = walk(noise=0.01)
    problem = AnchorProblem.of(log, fitted(log), 0.9)
    x, gaps = problem.anchors[:, 0], problem.optimal_q(problem.rewards).diff()[:, 0]
    expected = np.interp(x, grid, np.diff(q)[:, 0])
    assert_allclose(gaps[x.abs() < 1.5], expected[x.abs() < 1.5], atol=0.05, rtol=0.1)


def test_a_value_cannot_grow_past_the_best_reward_at_an_edge():
    log = walk(noise=0.01)
    log = replace(log, after=1.2 * log.after, rewards=log.before[:, 0])
    problem = AnchorProblem.of(log, fitted(log), 0.99)
    assert problem.optimal_q(problem.rewards).max() <= 100 * log.rewards.max()


@pytest.mark.parametrize(("weight", "is_missed"), [(0, False), (2, True)])
def test_the_check_notices_a_cause_that_the_coordinates_lack(weight, is_missed):
    log = walk(noise=0.1)
    other = torch.tensor(np.random.default_rng(1).normal(size=(len(log), 1)))
    log = replace(log, rewards=log.rewards + weight * other[:, 0])
    missed = verdict(log, other).missed
    assert missed > 0.5 if is_missed else missed < 0.05


def test_the_check_notices_a_small_cause_that_decides_between_actions():
    log = walk(noise=0.1)
    price = torch.tensor(np.random.default_rng(1).normal(size=(len(log), 1)))
    priced = replace(log, rewards=log.rewards + 0.18 * (price * log.taken.diff())[:, 0])
    assert verdict(log, price).fault is None
    assert "decides between" in verdict(priced, price).fault


@pytest.mark.parametrize(("weight", "is_rejected"), [(0, False), (0.55, True)])
def test_the_check_notices_a_cause_that_hides_behind_the_actions(weight, is_rejected):
    rng, log = np.random.default_rng(1), walk(noise=0.1)
    cause, error = torch.tensor(rng.normal(size=(2, len(log))))
    taken = torch.eye(2).double()[(cause > 0).long()]
    after = log.after + PUSH * (taken.diff() - log.taken.diff())
    log = replace(log, action=taken.argmax(1), after=after, rewards=log.rewards + weight * cause)
    found = verdict(log, (cause + 0.5 * error)[:, None])
    assert found.missed < 0.1
    assert ("actions follow" in (found.fault or "")) == is_rejected


def test_the_check_notices_rare_large_shocks():
    log = walk(noise=0.1)
    jumps = torch.tensor(
        np.random.default_rng(1).choice([-5, 0, 5], (4000, 1), p=[0.02, 0.96, 0.02])
    )
    risky = replace(
        log, after=log.after + jumps * log.taken[:, 1:], rewards=-log.before[:, 0].abs()
    )
    assert verdict(log).bias < 0.01 < 0.1 < verdict(risky).bias


def test_the_logging_policy_is_found_only_if_it_depends_on_the_population():
    points = torch.tensor([[-1.0], [1.0]]).double()
    operator, coin = walk(0.01, explore=0.2), walk(0.01)
    dynamics = fitted(operator)
    found = dynamics.operator.chances(dynamics.features.raw(points))
    assert_allclose(found, [[0.1, 0.9], [0.9, 0.1]], atol=0.05)
    assert fitted(coin).operator is None


@pytest.mark.parametrize(("right", "expected"), [(100, 1), (80, 0.6), (50, 0), (10, 0)])
def test_an_operator_is_as_reliable_as_its_record_is_better_than_chance(right, expected):
    chosen = torch.tensor([[1.0, 0.0]]).double().expand(100, 2)
    is_best = torch.eye(2).double()[(torch.arange(100) >= right).long()]
    assert reliability(chosen, is_best, torch.ones(100).double()) == expected


def test_coordinates_recover_a_curved_state_among_columns_that_do_not_matter():
    rng = np.random.default_rng(0)
    actions, state = rng.integers(2, size=3000), rng.uniform(-1.7, 1.7, (3000, 4))
    moved = state * (0.95, 0.8, 0.6, 0) + (0.1, 0.1, 0.8, 1) * rng.normal(size=(3000, 4))
    moved[:, 0] += 0.4 * actions - 0.2

    def summaries(hidden):
        mean, variance, *others = hidden.T
        table = np.column_stack([mean, mean**2 + 0.4 * variance - 1, np.sin(2 * mean), *others])
        return table + 0.02 * rng.normal(size=table.shape)

    rewards = -(state[:, 0] ** 2) - 0.5 * state[:, 1]
    log = observed(summaries(state), summaries(moved), actions, rewards, 0.02)
    found = find_coordinates(log, 0 * log.noise, 0.9).apply(log).before.numpy()
    assert found.shape[1] == 2
    explained = np.c_[found, np.ones(3000)] @ np.linalg.lstsq(np.c_[found, np.ones(3000)], state)[0]
    assert_allclose(explained.var(0) / state.var(0), [1, 1, 0, 0], atol=0.05)


def test_there_are_no_coordinates_in_pure_noise():
    before, after, rewards = np.random.default_rng(0).normal(size=(3, 2000, 5))
    log = observed(before, after, np.arange(2000) % 2, rewards[:, 0], 0.1)
    assert find_coordinates(log, 0 * log.noise, 0.9) is None


@pytest.mark.parametrize("is_from_sample", [False, True])
def test_a_reward_is_not_credited_to_the_action_that_reveals_it(is_from_sample):
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=8000), 0.3 * rng.normal(size=(2, 8000))
    actions = np.where(rng.random(8000) < 0.1, rng.integers(2, size=8000), x < 0)
    before, after = x + errors[0], 0.9 * x + SHOCK * rng.normal(size=8000) + errors[1]
    rewards = (before if is_from_sample else x) + 0.1 * rng.normal(size=8000)
    log = observed(before[:, None], after[:, None], actions, rewards, 0.3)
    gap, naive = (
        fitted(each)(torch.zeros(2, 1).double(), torch.eye(2).double()).rewards.diff().abs()
        for each in (log, replace(log, noise=1e-9 * log.noise))
    )
    # The correction is of first order, so it leaves a part of the bias.
    assert gap < (0.01 if is_from_sample else naive / 2)


def test_the_sums_by_action_are_the_dense_normal_equations():
    log = walk(noise=0.2, explore=0.1)
    rough, targets = Dynamics.rough(log, len(log)), torch.column_stack([log.after, log.rewards])
    no_noise, of_reward = torch.full((4, 1), 1e-30).double(), rough.posteriors[1].mean
    equations = Equations(rough.features, rough.scatter, no_noise, of_reward, log.taken.mean(0))
    grams, moments = equations.sums(log, targets)
    design = rough.features(log.before, log.taken)
    weights = 1 / rough.scatter.variances(log.before, log.taken)
    assert_allclose(grams, torch.einsum("mt,mi,mj->tij", weights, design, design), atol=1e-4)
    assert_allclose(moments, (weights * targets).T @ design, atol=1e-4)


def test_the_features_derivatives_are_those_of_autograd():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=(2, 300, 3))
    log = observed(before, after, np.arange(300) % 2, after[:, 0], 0.05)
    features, points = Features.fit(log, 300), log.after[:5]
    raw, directions = features.raw(points), torch.tensor(rng.normal(size=(2, 5, 3)))
    slopes = torch.einsum("mfmk->mfk", torch.autograd.functional.jacobian(features.raw, points))
    weights = torch.tensor(rng.normal(size=raw.shape[1]))
    assert_allclose(features.gradient(points, raw, weights), weights @ slopes, atol=1e-9)
    expected = torch.einsum("mfk,cmk->cf", slopes, directions)
    assert_allclose(features.summed_slopes(points, raw, directions), expected, atol=1e-9)
