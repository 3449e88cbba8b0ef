import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf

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


def test_the_defaults_recover_q_star():
    rng = np.random.default_rng(0)
    hidden = rng.uniform((-1.5, 0.4), (1.5, 1.4), (200, 2))
    probes = hidden[:, :1, None] + hidden[:, 1:, None] * rng.normal(size=(200, 2000, 1))
    model = mf.MFFQI(ENV.gamma).fit(ENV.sample(2000, 500, seed=11))
    truth = ENV.optimal_q(hidden)
    assert np.sqrt(np.mean((model.q_values(probes) - truth) ** 2)) < 0.25 * truth.std()
