"""Planning and evaluating to a deadline, against backward induction on a known chain."""

import signal
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.fqi.bellman import Bellman
from tests import samples

LEVELS, COST, HORIZON = np.arange(4), 2.5, 6


def step(levels, invests):
    """Each level earns its number. Investing costs now, and raises the level for good."""
    return np.minimum(levels + invests, 3), levels - COST * invests


def true_q(gamma):
    """(steps left - 1, level, action)."""
    after, rewards = step(LEVELS[:, None], np.arange(2))
    q = [rewards]
    while len(q) < HORIZON:
        q.append(rewards + gamma * q[-1].max(1)[after])
    return np.array(q)


def seen(levels, seed=0):
    return levels[:, None, None] + 0.02 * np.random.default_rng(seed).normal(
        size=(len(levels), 30, 1)
    )


def log(rows=160):
    levels, invests = np.arange(rows) % 4, np.arange(rows) // 4 % 2
    after, rewards = step(levels, invests)
    return mf.Transitions(seen(levels), invests, rewards, seen(after, 1))


def fit(gamma=1, checkpoint=None, **options):
    return samples.on_the_log(gamma, horizon=HORIZON, features=16, **options).fit(log(), checkpoint)


@pytest.fixture(scope="module")
def model():
    return fit()


@pytest.mark.parametrize(("gamma", "solver"), [(1, "direct"), (0.9, "nystrom"), (1, "cg")])
def test_q_is_that_of_backward_induction(gamma, solver):
    model, expected = fit(gamma, solver=solver), true_q(gamma)
    levels, left = np.tile(LEVELS, HORIZON), np.arange(1, HORIZON + 1).repeat(4)
    assert_allclose(
        model.q_values(seen(levels), steps_left=left), expected.reshape(-1, 2), atol=0.1
    )
    assert_array_equal(model.predict(seen(levels), steps_left=left), expected.argmax(2).ravel())
    assert_array_equal(
        model.q_values(seen(LEVELS)), model.q_values(seen(LEVELS), steps_left=HORIZON)
    )


@pytest.mark.parametrize("gamma", [1, 0.5])
def test_q_never_exceeds_the_best_reward_at_every_step_that_is_left(gamma):
    model, left = fit(gamma, outer="linear", view="moments", pessimism=0), np.arange(1, HORIZON + 1)
    far_above = model.q_values(seen(np.full(HORIZON, 50)), steps_left=left)
    assert_allclose(far_above.max(1), LEVELS.max() * np.cumsum(gamma ** (left - 1)))


def test_decisions_and_files_know_the_steps_left(model, tmp_path):
    model.save(tmp_path / "policy.mf")
    found = mf.load(tmp_path / "policy.mf").decide(seen(np.zeros(2)), steps_left=[2, 6])
    assert_array_equal(found.action, [0, 1])
    assert_allclose(found.margin, np.ptp(true_q(1)[[1, 5], 0], axis=1), atol=0.1)
    assert model.explain(seen(np.zeros(1)), steps_left=2).action == 0


def test_a_stopped_fit_resumes(model, tmp_path):
    targets, calls = Bellman.targets, count(1)

    def interrupting(self, next_q):
        if (tmp_path / "fit" / "setting.mf").exists() and next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return targets(self, next_q)

    with patch.object(Bellman, "targets", interrupting), pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path)
    resumed, probes = fit(checkpoint=tmp_path), seen(LEVELS)
    assert resumed.summary()["job"]["resumed_at_step"] == 3
    for left in (1, HORIZON):
        assert_allclose(
            resumed.q_values(probes, steps_left=left), model.q_values(probes, steps_left=left)
        )


def test_evaluation_follows_the_policy_step_by_step(model):
    found = mf.evaluate(model, log(), baseline=mf.Constant(0))
    assert found.policy.value == pytest.approx(true_q(1)[-1].max(1).mean(), abs=0.1)
    assert found.baseline.value == pytest.approx(HORIZON * LEVELS.mean(), abs=0.1)
    assert found.horizon == "A value is the sum of the first 6 rewards."
    assert mf.evaluate(model, log(), horizon=2).value == pytest.approx(2 * LEVELS.mean(), abs=0.1)


def test_the_season_is_planned_and_judged():
    """With so many agents, the weeks that are left were once dropped from the latent view."""
    env = mf.envs.make("season", agents=2000)
    data = env.sample(2000, 3000)
    model = mf.MFFQI(1, horizon=20, action_space=env.action_space).fit(data)
    assert model.settings_["view"] == "latent"
    assert env.regret(model, episodes=32, agents=2000) < 0.15
    rolled = mf.evaluate(model, env, episodes=8)
    assert rolled.trusted
    assert rolled.low < env.optimal_value() < rolled.high
    collected = mf.collect(env, model, episodes=2)
    assert (collected.actions[:, 1].reshape(2, 20).sum(1) == 4).all()
    assert len(mf.concat([env.sample(200, 5), collected])) == 240


def test_evaluation_in_fitted_dynamics_counts_to_the_deadline():
    env = mf.envs.make("herding", agents=200)
    found = mf.evaluate(mf.Constant(1), env.sample(300, 200), gamma=1, horizon=5)
    truth = mf.evaluate(mf.Constant(1), env, gamma=1, horizon=5, episodes=300)
    assert "dynamics" in found.method
    assert found.low < truth.value < found.high


def test_a_deadline_that_is_flagged_terminal_is_noticed():
    data, rows = log(), np.arange(160)
    arrays = data.states, data.actions, data.rewards, data.next_states
    with pytest.warns(mf.DataWarning, match="flagged terminal after exactly 5 steps"):
        samples.on_the_log(1, horizon=5, features=16).fit(
            mf.Transitions(*arrays, rows % 5 == 4, episodes=rows // 5)
        )


@pytest.mark.parametrize("left", [0, 7, 1.5, [1, 2], "3"])
def test_steps_left_must_be_within_the_horizon(model, left):
    with pytest.raises(mf.InputError, match="from 1 to the horizon"):
        model.predict(seen(LEVELS), steps_left=left)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1}, "or 1 with a horizon"),
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 5, "iterations": 3}, "leave iterations"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.MFFQI(**options).fit(log())
