"""Logged chances remove what the operator knew, in fitted dynamics and in evaluations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from tests import alarms
from tests.coverage.test_habit import at
from tests.evaluation import together

GAMMA, KEPT, PUSH, COST = 0.7, 0.6, 0.4, 0.8
PROBES, CONSTANTS = at([-0.5, 0.0, 0.5]), [mf.Constant(0), mf.Constant(1)]


def foreseen(runs, steps, on_reward=0.0, on_state=0.0, lasting=0.0, sees_cause=True, seed=0):
    """A log with its chances, and without.

    The reward is the mean x, less the cost of action 1, which pushes x up by too little to pay.
    The operator mostly takes it when a hidden cause is positive, or else when x is negative.
    """
    rng = np.random.default_rng(seed)
    x, cause, rows = rng.normal(0, 0.5, runs), rng.choice([-1.0, 1.0], runs), []
    for _ in range(steps + 1):
        liking = 0.5 + 0.35 * np.sign(cause if sees_cause else -x)
        action = (rng.random(runs) < liking).astype(int)
        reward = x - COST * action + on_reward * cause * (1 + action) + rng.normal(0, 0.2, runs)
        rows.append((x, action, reward, np.where(action, liking, 1 - liking)))
        x = KEPT * x + PUSH * (action - 0.5) + on_state * cause + rng.normal(0, 0.2, runs)
        cause = np.where(rng.random(runs) < lasting, cause, rng.choice([-1.0, 1.0], runs))
    x, actions, rewards, chances = (np.stack(each, 1).ravel() for each in zip(*rows, strict=True))
    arrays = x[:, None, None] + rng.normal(0, 0.5, (len(x), 40, 1)), actions, rewards
    episodes = np.arange(runs).repeat(steps + 1)
    return [
        mf.Transitions.from_trajectories(*arrays, episodes=episodes, propensities=given)
        for given in (chances, None)
    ]


def value(share):
    """Of taking action 1 at random in this share of the steps."""
    return (GAMMA * PUSH * (share - 0.5) / (1 - GAMMA * KEPT) - COST * share) / (1 - GAMMA)


def fit(log):
    return mf.MFFQI(GAMMA, features=8).fit(log)


def evaluated(policies, log, **options):
    return together.evaluated(policies, log, **{"gamma": GAMMA, "features": 8} | options)


def assert_cover(results, truths, error):
    for result, truth in zip(results, truths, strict=True):
        assert result.low < truth < result.high
        assert result.value == pytest.approx(truth, abs=error)


def test_independent_transitions_give_the_right_policy():
    weighted, fooled = map(fit, foreseen(800, 1, on_reward=0.3, on_state=0.2))
    assert fooled.predict(PROBES).tolist() == [1, 1, 1]
    assert weighted.predict(PROBES).tolist() == [0, 0, 0]
    gap = (1 - GAMMA) * (value(1) - value(0))
    assert np.diff(weighted.q_values(PROBES)).mean() == pytest.approx(gap, abs=0.2)
    assert weighted.summary()["data"]["uses_propensities"]


@alarms.poor_policy
def test_chances_change_no_fit_if_the_operator_hid_nothing():
    given, plain = map(fit, foreseen(20, 20, sees_cause=False))
    assert_array_equal(given.q_values(PROBES), plain.q_values(PROBES))


def test_only_the_logging_policy_keeps_what_it_gained_by_knowing():
    results = evaluated([*CONSTANTS, mf.LOGGED], foreseen(50, 20, on_reward=0.5, on_state=0.2)[0])
    assert_cover(results, [value(0), value(1), value(0.5) + 0.35 * 0.5 / (1 - GAMMA)], 0.5)
    assert results[0].method == "fitted dynamics"


def test_a_lasting_cause_is_taken_back_from_the_actions():
    results = evaluated(CONSTANTS, foreseen(75, 20, on_state=0.3, lasting=0.8)[0])
    assert_cover(results, [value(0), value(1)], 0.6)
    assert results[1].value < results[0].value


@pytest.mark.parametrize("options", [{"gamma": 0}, {"horizon": 1}])
def test_a_bandits_values_are_the_doubly_robust_ones(options):
    log = foreseen(300, 1, on_reward=0.5)[0]
    *results, logged = evaluated([*CONSTANTS, mf.LOGGED], log, backup="log", **options)
    assert_cover(results, [0, -COST], 0.2)
    assert logged.value == pytest.approx(log.rewards.mean(), abs=0.01)
    x = np.random.default_rng(0).normal(0, 0.5, len(log))  # The log's first draw.
    modelled = x[:, None] - COST * np.arange(2)
    weights = (log.actions[:, None] == np.arange(2)) / log.propensities[:, None]
    robust = (modelled + weights * (log.rewards[:, None] - modelled)).mean(0)
    assert_allclose([each.value for each in results], robust, atol=0.03)
