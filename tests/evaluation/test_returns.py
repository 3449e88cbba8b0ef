"""What the logged rewards settle by themselves."""

import numpy as np
import pytest
from scipy import stats

import mf_scale as mf
from tests.evaluation import chain


def assert_is_the_means_interval(result, sample):
    low, high = stats.ttest_1samp(sample, 0).confidence_interval()
    assert result.value == pytest.approx(sample.mean(), abs=1e-3 * (high - low))
    assert result.high - result.low == pytest.approx(high - low, rel=0.07)


@pytest.mark.parametrize("offset", [0, 1e10])
def test_at_gamma_zero_the_logging_policys_value_is_the_mean_reward(offset):
    rng = np.random.default_rng(0)
    states = 0.5 * rng.normal(size=(300, 1, 1)) + rng.normal(size=(300, 20, 1))
    rewards = offset + states.mean(axis=(1, 2))
    data = mf.Transitions(states, rng.integers(2, size=300), rewards, states)
    result = mf.evaluate(mf.LOGGED, data, gamma=0)
    assert_is_the_means_interval(result, rewards)
    assert "first step alone" in str(result)


def test_whole_episodes_give_their_mean_return_though_the_state_hides_the_time():
    rng, step = np.random.default_rng(0), np.arange(300) % 5
    states, rewards = rng.normal(size=(2, 300, 3, 1)), 3.0 * step + rng.normal(size=300)
    data = mf.Transitions(
        states[0], [0] * 300, rewards, states[1], step == 4, episodes=np.arange(300) // 5
    )
    result = mf.evaluate(mf.LOGGED, data, gamma=0.5)
    returns = rewards.reshape(60, 5) @ 0.5 ** np.arange(5)
    assert result.low < returns.mean() < result.high
    assert result.value == pytest.approx(returns.mean(), abs=0.1)
    assert "still to come" not in result.horizon


def test_the_horizon_is_stated():
    result = mf.evaluate(mf.LOGGED, chain.trajectories(40, 3), gamma=0.7)
    assert "Steps 1 to 9 carry 95%" in result.horizon  # 0.7 ** 9 is 0.04.
    assert "stop with 34% of it still to come" in result.to_dict()["horizon"]  # 0.7 ** 3


def test_an_interval_stays_within_what_the_rewards_allow():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(2, 100, 3, 1)), rng.integers(2, size=100)
    data = mf.Transitions(states[0], actions, -1.0 * (actions * rng.random(100) > 0.5), states[1])
    gain = mf.evaluate(mf.Constant(0), data, gamma=0.5, baseline=mf.Constant(1))
    assert gain.policy.low < gain.policy.high == 0
    assert gain.low < 1 < gain.high


def test_what_follows_a_short_trial_with_one_action_for_each_episode_is_doubted():
    rng, episodes = np.random.default_rng(0), np.arange(240) // 3
    states = rng.normal(size=(2, 240, 3, 1))
    data = mf.Transitions(states[0], episodes % 2, rng.random(240), states[1], episodes=episodes)
    with pytest.warns(mf.DataWarning, match="repeat more often.* 73% of the weight"):
        mf.evaluate(mf.LOGGED, data, gamma=0.9)
    assert mf.evaluate(mf.LOGGED, data, gamma=0.5).trusted
