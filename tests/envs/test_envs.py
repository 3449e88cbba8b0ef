import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from bench.hard_cases import Cliff
from bench.problems import Clinics, Correlation, FiveDimensions, Flock

ENV = mf.envs.make("herding")
PULL, PUSH, COST = np.array([(1, 0, 0), (1, -0.4, 0.05), (1, 0.4, 0.05), (0.6, 0, 0.25)]).T


def from_moments(populations):
    hidden = np.column_stack([populations.mean(axis=(1, 2)), populations.std(axis=(1, 2))])
    return ENV.optimal_q(hidden).argmax(axis=1)


def by_threshold(populations):
    return np.where(populations.mean(axis=(1, 2)) > 0, 1, 2)


def brute_force_value(policy):
    """Move real agents by the defining equation, and add up the rewards."""
    rng, runs = np.random.default_rng(5), 1500
    x = rng.uniform(-2, 2, (runs, 1)) + rng.uniform(0.3, 1.5, (runs, 1)) * rng.normal(
        size=(runs, 400)
    )
    total = 0
    for step in range(70):
        action = policy(x[:, :, None])
        total += 0.9**step * ((np.abs(x) < 1).mean(axis=1) - COST[action]).mean()
        m = x.mean(axis=1, keepdims=True)
        x = 0.95 * (m + PULL[action, None] * (x - m)) + PUSH[action, None]
        x += 0.2 * rng.normal(size=(runs, 1)) + 0.3 * rng.normal(size=x.shape)
    return total


def test_the_known_values():
    assert ENV.optimal_value() == pytest.approx(7.2, abs=0.02)
    assert ENV.value(0) == pytest.approx(5.3, abs=0.06)


@pytest.mark.parametrize("policy", [from_moments, by_threshold])
def test_values_match_a_simulation_of_the_agents(policy):
    assert ENV.value(policy, episodes=1000, agents=400) == pytest.approx(
        brute_force_value(policy), abs=0.06
    )


def test_regret_runs_from_the_optimum_to_random_play():
    rng = np.random.default_rng(0)
    assert 0 <= ENV.regret(from_moments) < 0.005
    uniform = ENV.regret(lambda seen: rng.integers(4, size=len(seen)), episodes=2000, agents=1)
    assert uniform == pytest.approx(1, abs=0.05)
    with pytest.raises(mf.InputError, match="from 0 to 3"):
        ENV.value(4)


def test_samples_follow_the_dynamics():
    data = ENV.sample(2000, 2000, seed=3)
    before, after = (part.values.reshape(2000, 2000) for part in (data.states, data.next_states))
    shared = after.mean(axis=1) - 0.95 * before.mean(axis=1) - PUSH[data.actions]
    assert_allclose([shared.mean(), shared.std()], [0, 0.2], atol=0.015)
    spread = np.hypot(0.95 * PULL[data.actions] * before.std(axis=1), 0.3)
    assert_allclose(after.std(axis=1), spread, rtol=0.1)
    assert_allclose(data.rewards, (np.abs(before) < 1).mean(axis=1) - COST[data.actions])
    assert_array_equal(ENV.sample(9, 9, seed=3).rewards, ENV.sample(9, 9, seed=3).rewards)


@pytest.fixture(scope="module", params=[*mf.envs.NAMES, "cliff"])
def env(request):
    return Cliff() if request.param == "cliff" else mf.envs.make(request.param)


def test_q_star_is_the_return_of_acting_on_it(env):
    assert_is_optimal(env)


@pytest.mark.parametrize("make", [Correlation, FiveDimensions, Clinics, Flock])
def test_q_star_of_the_benchmarks_problems(make):
    assert_is_optimal(make())


def assert_is_optimal(env):
    """A Q that equals its own greedy policy's return is Q*. Rollouts need no quadrature."""
    rng, runs = np.random.default_rng(0), 1500
    starts = env._start(3, rng)
    first = np.tile(np.arange(len(env.action_names)), 3).repeat(runs)
    hidden, actions = starts.repeat(len(first) // 3, axis=0), first
    total, weight = 0, 1
    for _ in range(70):
        total += weight * env._reward(hidden, actions)
        hidden = env._advance(hidden, actions, rng)
        weight *= env.gamma * ~env._ends(hidden)
        actions = env.optimal_q(hidden).argmax(axis=1)
    returns = total.reshape(3, -1, runs)
    allowance = 4 * returns.std(axis=2) / runs**0.5 + 0.02
    assert (np.abs(env.optimal_q(starts) - returns.mean(axis=2)) < allowance).all()


@pytest.mark.parametrize("name", mf.envs.NAMES)
def test_actions_cost_now_and_pay_later(name):
    env, myopic = mf.envs.make(name), mf.envs.make(name, gamma=0)
    hidden = env._start(200, np.random.default_rng(0))
    assert not myopic.optimal_q(hidden).argmax(axis=1).any()
    assert min(env.regret(action) for action in range(len(env.action_names))) > 0.5


def test_logged_rewards_agree_with_the_whole_populations(env):
    rng = np.random.default_rng(0)
    hidden, actions = env._start(20, rng), rng.integers(len(env.action_names), size=20)
    states = env._agents(hidden, 50_000, torch.Generator().manual_seed(0))
    assert_allclose(
        env._logged_reward(hidden, states, actions), env._reward(hidden, actions), atol=0.02
    )


def test_polarised_populations_differ_in_shape_alone():
    states = mf.envs.make("polarisation").sample(30, 40_000).states.values.reshape(30, -1, 2)
    for agents in states:
        assert_allclose(agents.mean(axis=0), 0, atol=0.03)
        assert_allclose(np.cov(agents.T), np.eye(2), atol=0.04)
    assert np.ptp((states[:, :, 0] ** 3).mean(axis=1)) > 1.5


def test_the_operator_is_optimal_except_when_exploring():
    for explore, share in ((0, 1), (0.4, 0.7), (1, 0.25)):
        data = ENV.sample_trajectories(1000, 4000, explore=explore)
        agreed = data.actions == from_moments(data.states.values.reshape(1000, -1, 1))
        assert agreed.mean() == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(("n", "length"), [(1, 40), (7, 1), (95, 10), (100, 10)])
def test_trajectories_have_the_asked_size_and_join_up(env, n, length):
    data = env.sample_trajectories(n, 3, seed=n, explore=1, length=length)
    episodes = data._steps.episode
    assert len(data) == n
    assert np.bincount(episodes).max() <= length
    goes_on = np.flatnonzero(np.diff(episodes) == 0)
    before, after = (part.values.reshape(n, -1) for part in (data.states, data.next_states))
    assert_array_equal(after[goes_on], before[goes_on + 1])
    assert not data.terminals[goes_on].any()
    assert data.terminals.any() or n < 95 or not isinstance(env, Cliff)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ENV.sample_trajectories(9, 9, explore=10), "explore is 10"),
        (lambda: ENV.sample_trajectories(9, 9, length=0), "length is 0"),
        (lambda: ENV.sample_trajectories(10**9, 10**6), "do not fit"),
        (lambda: mf.envs.make("herding", gamma=1), "gamma is 1"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(mf.InputError, match=message):
        call()


def test_a_constant_policy_is_its_label():
    env = mf.envs.make("herding")
    assert env.value(mf.Constant(1)) == env.value(1) != env.value(0)
