"""The stages of fitted dynamics, on coordinates whose true law is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.observed import Layout
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.dynamics.view.check import check
from mf_scale.dynamics.view.coordinates import find_coordinates
from tests.dynamics.walks import PUSH, SHOCK, learned, observed, runs, walk


def fitted(log):
    return learned(log).model.dynamics


def rough(log):
    """The rows' coordinates are taken for the true states."""
    return Dynamics.rough(log, Features.fit(log, len(log)))


def standardised(log):
    return log.onto(1 / log.before.std(0, keepdim=True))


def verdict(log, *others):
    return check(log, rough(log), torch.cat([log.before, *others], dim=1), 0.9)


def steps(dynamics, x):
    """For each action, after earlier ones that are unknown."""
    points = x * torch.eye(1, dynamics.sample.width).double().expand(2, -1)
    return dynamics(points, torch.eye(2).double()).draws.mean(0)[:, 0] - x


@pytest.mark.parametrize("seed", range(3))
def test_an_operator_who_sees_through_the_noise_does_not_bias_an_actions_effect(seed):
    log = walk(noise=0.3, explore=0.1, seed=seed)
    naive = rough(log)
    assert steps(fitted(log), 0.0).diff() == pytest.approx(2 * PUSH, abs=0.08)
    assert steps(naive, 0.0).diff() < 2 * PUSH - 0.2


@pytest.mark.parametrize("acts_on_sample", [True, False])
def test_an_actions_effect_is_right_whatever_the_operator_saw(acts_on_sample):
    log = runs(0.15, explore=0.3, keep=1.0, on_sample=acts_on_sample, shape=(1, 4000))
    assert steps(fitted(log), 0.0).diff() == pytest.approx(2 * PUSH, abs=0.04)


@pytest.mark.parametrize("delay", [1, 3])
def test_a_delay_is_found(delay):
    dynamics = fitted(runs(0.15, explore=0.4, delay=delay))
    assert dynamics.layout == Layout(seen=1, lags=delay)
    states = torch.tensor([[0.0] + [0.5, 0.5] * delay] * 2).double()
    assert steps(dynamics, 0.0).diff() == pytest.approx(0, abs=0.05)
    states[:, -2:] = torch.eye(2)
    reached = dynamics(states, torch.full((2, 2), 0.5).double()).draws.mean(0)[:, 0]
    assert reached.diff() == pytest.approx(2 * PUSH, abs=0.06)


@pytest.mark.parametrize(("noise", "explore"), [(0.01, 1.0), (0.3, 1.0), (0.3, 0.2)])
def test_a_plain_problem_gets_no_lags_and_no_hidden_cause(noise, explore):
    assert fitted(standardised(runs(noise, explore))).layout == Layout(seen=1)


def test_a_hidden_cause_is_found():
    dynamics = fitted(standardised(log := runs(0.1, cause=0.25, keep=0.6)))
    assert dynamics.layout == Layout(seen=1, hidden=1)
    assert steps(dynamics, 0.0).diff() * log.before.std() == pytest.approx(2 * PUSH, abs=0.05)


def test_sampling_noise_is_taken_for_neither_a_pull_to_the_mean_nor_a_shock():
    dynamics = fitted(walk(noise=0.4, count=20_000))
    assert steps(dynamics, 1.0).mean() == pytest.approx(-0.1, abs=0.03)  # The plain fit has -0.22.
    assert dynamics.shocks.sqrt() == pytest.approx(SHOCK, abs=0.05)


def test_a_few_rows_that_join_by_chance_do_not_set_the_noise():
    log = walk(noise=0.3, count=1000)
    log.before[[100, 200, 300]] = log.after[[99, 199, 299]]
    assert learned(log).model.noise.covariance.sqrt() == pytest.approx(0.3, abs=0.01)


def test_agents_who_are_followed_are_not_corrected_for_noise_that_cancels():
    assert steps(fitted(walk(0.6, is_followed=True)), 1.0).mean() == pytest.approx(-0.07, abs=0.03)


def test_the_chance_of_ending_is_learned():
    log = walk(noise=0.01)
    chances = torch.sigmoid(2 - log.before[:, 0])
    draws = torch.tensor(np.random.default_rng(1).random(len(log)))
    after = torch.where((draws < chances)[:, None], log.after, log.before)
    dynamics = fitted(replace(log, after=after, continues=(draws < chances).double()))
    found = dynamics(log.before, log.taken).continues
    assert (found - chances).abs().mean() < 0.02


def test_planning_on_anchors_matches_value_iteration_on_a_fine_grid():
    grid, (nodes, weights) = np.linspace(-6, 6, 601), np.polynomial.hermite_e.hermegauss(15)
    reached = 0.9 * grid[:, None, None] + np.array([[-PUSH], [PUSH]]) + SHOCK * nodes
    q = np.zeros((601, 2))
    for _ in range(200):
        q = 0.9 * np.interp(reached, grid, q.max(1)) @ weights / weights.sum() - grid[:, None] ** 2
    log = walk(noise=0.01)
    problem = AnchorProblem.of(log, rough(log), 0.9)
    x, gaps = problem.anchors[:, 0], problem.optimal_q(problem.rewards).diff()[:, 0]
    expected = np.interp(x, grid, np.diff(q)[:, 0])
    assert_allclose(gaps[x.abs() < 1.5], expected[x.abs() < 1.5], atol=0.05, rtol=0.1)


def test_a_policy_on_anchors_earns_only_until_its_episode_ends():
    log, chances = walk(noise=0.01), torch.tensor([0.8, 0.5]).double()
    problem = AnchorProblem.of(log, rough(log), 0.9)
    ones = torch.ones_like(problem.rewards)
    q = replace(problem, continues=chances * ones).policy_q(ones / 2, ones[:, :, None])
    value = 1 / (1 - 0.9 * chances.mean())
    assert_allclose(q[:, :, 0], (1 + 0.9 * chances * value) * ones, atol=1e-4)


def test_a_value_cannot_grow_past_the_best_reward_at_an_edge():
    log = walk(noise=0.01)
    log = replace(log, after=1.2 * log.after, rewards=log.before[:, 0])
    problem = AnchorProblem.of(log, rough(log), 0.99)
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
    of_operator, of_coin = LoggingPolicy.fit(operator), LoggingPolicy.fit(coin)
    assert_allclose(of_operator.chances(points), [[0.1, 0.9], [0.9, 0.1]], atol=0.05)
    assert (of_operator.deliberation(operator), of_coin.deliberation(coin)) == (1, 0)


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
        each(torch.zeros(2, 1).double(), torch.eye(2).double()).rewards.diff().abs()
        for each in (fitted(log), rough(log))
    )
    assert gap < (0.01 if is_from_sample else naive / 2)


def test_a_surface_is_the_features_times_their_weights():
    rng, log = np.random.default_rng(0), runs(0.1, shape=(6, 50))
    states = torch.tensor(rng.normal(size=(300, 7)))
    log = replace(log, before=states, layout=Layout(seen=1, hidden=1, context=1, lags=2))
    features = Features.fit(log, len(log))
    design = features(states, log.taken)
    weights = torch.tensor(rng.normal(size=(design.shape[1], 3)))
    assert_allclose(features.surface(weights)(states, log.taken), design @ weights, atol=1e-8)
