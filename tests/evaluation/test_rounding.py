"""Another processor rounds differently. That must move no value and flip no verdict."""

import numpy as np
import pytest

import mf_scale as mf
from tests import alarms, samples
from tests.evaluation.chain import GAMMA, independent

SEEDS = range(5)


def agents_of(data):
    return [
        each.values.reshape(len(data), -1, each.width) for each in (data.states, data.next_states)
    ]


def nudged_log(data, seed):
    before, after = samples.nudged(np.stack(agents_of(data)), seed)
    return mf.Transitions(before, data.actions, data.rewards, after)


def estimates(data, policy):
    found = (mf.evaluate(policy, nudged_log(data, seed), gamma=GAMMA) for seed in SEEDS)
    return np.array([(each.low, each.value, each.high) for each in found])


@alarms.short_log
def test_an_embedding_with_few_directions():
    """Four levels under a smooth kernel: its last main directions hold nothing but rounding."""
    found = []
    for seed in SEEDS:
        data = nudged_log(independent(40), seed)
        found.append(mf.evaluate(mf.MFFQI(GAMMA, **samples.FIXED).fit(data), data).value)
    np.testing.assert_allclose(found, 1.2101, atol=2e-4)


def test_lone_agents_whose_spread_is_only_rounding():
    data = independent(120)
    before, after = (each[:, :1] for each in agents_of(data))
    found = estimates(mf.Transitions(before, data.actions, data.rewards, after), mf.Constant(1))
    np.testing.assert_allclose(found, [[0.6859, 1.088, 1.5101]] * len(SEEDS), atol=2e-4)


def same_everywhere(count, actions, reward, seed):
    states = samples.nudged(np.ones((count, 2, 1)), seed) if seed else np.ones((count, 2, 1))
    return mf.Transitions(states, np.resize(actions, count), [reward] * count, states)


@pytest.mark.parametrize("reward", [1.0, 0.3, -7.1, 1e5 / 3])
def test_a_log_of_exactly_the_least_length_is_trusted(reward):
    for seed, gamma in enumerate([0.5, 0.3, 0.7, 0.9]):
        found = mf.evaluate(mf.LOGGED, same_everywhere(20, [7], reward, seed), gamma=gamma)
        assert found.trusted
        assert found.value == pytest.approx(reward / (1 - gamma))


def test_one_transition_fewer_is_not():
    with pytest.warns(mf.DataWarning, match="counts as about 19 transitions"):
        mf.evaluate(mf.LOGGED, same_everywhere(19, [7], 1.0, 0), gamma=0.5)


@pytest.mark.parametrize("reward", [1.0, 0.3, -7.1, 1e5 / 3])
def test_equal_policies_are_never_told_apart(reward):
    for seed, gamma in enumerate([0.5, 0.3, 0.7, 0.9]):
        data = same_everywhere(60, [0, 1], reward, seed)
        gain = mf.evaluate(mf.Constant(0), data, gamma=gamma, baseline=mf.Constant(1))
        assert gain.low <= gain.value == 0 <= gain.high
