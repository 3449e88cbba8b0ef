"""The warnings about a log or a fit."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mf_scale as mf
from bench import hard_cases
from mf_scale.fqi.bellman import Bellman, greedy
from tests import samples

HERDING = mf.envs.make("herding")


def test_too_few_agents_are_reported():
    with pytest.warns(mf.DataWarning, match="Too few agents: with about 15 per") as caught:
        model = samples.on_the_log(0.9).fit(mf.envs.make("polarisation").sample(500, 15))
    assert model.summary()["warnings"] == [str(caught[0].message)]


def test_a_single_sampled_agent_is_reported():
    with pytest.warns(mf.DataWarning, match="each population has one"):
        samples.on_the_log(0.5).fit(HERDING.sample(400, 1))


def test_the_noise_share_is_the_scatter_of_q_over_repeated_samples():
    model = mf.MFFQI(0.9, pessimism=0).fit(HERDING.sample(500, 60))
    hidden, generator = (
        HERDING._start(2000, np.random.default_rng(0)),
        torch.Generator().manual_seed(0),
    )
    first, second = (model.q_values(HERDING._agents(hidden, 60, generator)) for _ in range(2))
    measured = float((first - second).square().mean() / 2 / first.var(0).mean())
    assert 0.5 < model.summary()["data"]["sampling_noise"] / measured < 2


def test_a_barely_logged_action_is_reported():
    with pytest.warns(mf.DataWarning, match=r"Barely logged: action 3 \(6 of 600 transitions\)"):
        mf.MFFQI(0.9).fit(hard_cases.with_rare_action(HERDING, 600, 100, seed=0))


def test_actions_that_are_all_scarce_are_reported():
    with pytest.warns(mf.DataWarning, match="Barely logged.*and 25 more"):
        samples.on_the_log(0.5).fit(
            mf.Transitions(**samples.log() | {"actions": np.arange(90) % 30})
        )


def test_a_reward_that_the_populations_do_not_explain_is_reported():
    log, rng = samples.log(400), np.random.default_rng(0)
    unseen = rng.integers(2, size=400)
    changes = {"actions": unseen, "rewards": rng.normal(size=400) - 3 * unseen}
    with pytest.warns(mf.DataWarning, match="populations explain only [0-4]%"):
        mf.MFFQI(0.5).fit(mf.Transitions(**log | changes))


@pytest.mark.parametrize(("slope", "message"), [(-3, "cycling"), (3, "ran to its bound")])
def test_an_iteration_that_does_not_contract_is_reported(slope, message):
    """Next states lie further out than any state, so a linear fit is extrapolated at each step."""
    states = np.linspace(-1, 1, 40).reshape(-1, 1, 1)
    data = mf.Transitions(states, [0] * 40, states.ravel(), slope * states)
    inner = {"name": "rbf", "lengthscale": 100}
    with pytest.warns(mf.ConvergenceWarning) as caught:
        model = mf.MFFQI(0.9, inner=inner, outer="linear", rank=1, ridge=1e-6).fit(data)
    assert message in str(caught[0].message)
    assert message in model.summary()["warnings"][0]


@pytest.mark.parametrize(("others", "is_reported"), [(97, True), (80, False)])
def test_one_runaway_state_that_lifts_the_rest_is_reported(others, is_reported):
    rewards = torch.linspace(0, 1, 200).double()
    bellman = Bellman(rewards, torch.ones(200, dtype=bool), 0.99, greedy(None), (0, 100))
    next_q = torch.tensor([[101.0]] + [[others]] * 199)
    assert bellman.ran_to_bound(next_q) == is_reported


def test_a_goal_that_earns_the_bound_is_not_reported():
    states = np.linspace(-2, 2, 200).reshape(-1, 1, 1)
    data = mf.Transitions(states, [0] * 200, np.abs(states).ravel() < 0.5, states / 2)
    model = samples.on_the_log(0.99).fit(data)
    assert_allclose(model.q_values(np.zeros((1, 1, 1))), 100, atol=1)
    assert model.summary()["warnings"] == []
