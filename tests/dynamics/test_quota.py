"""Costly actions whose use the log does not show, in the policy and in its evaluation."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.dynamics.learning.clues import Clues
from mf_scale.runtime.devices import CPU
from tests import alarms, needs
from tests.dynamics.walks import chains_of, runs

pytestmark = alarms.poor_policy


@pytest.fixture(scope="module")
def model():
    return mf.MFFQI(needs.GAMMA, features=32).fit(needs.log())


@pytest.mark.parametrize("taken", [None, [None] * 50], ids=["followed", "unknown"])
def test_a_controller_keeps_up_an_action_that_heads_off_an_unseen_harm(model, taken):
    controller = model.controller()
    _, actions, rewards = needs.run(
        lambda agents, _: controller.step(agents, taken=taken), 50, 40, seed=2
    )
    never = needs.run(lambda _, need: 0 * need, 50, 40, seed=2)[2]
    assert 0.15 < actions.mean() < 0.4  # The operator's share is 0.3.
    assert rewards.mean() > -0.2 > -1.5 > never.mean()


def test_an_action_that_was_not_taken_is_still_owed(model):
    agents, controller = np.zeros((2, 30, 1)), model.controller()
    advice = [controller.step(agents, taken=[0, 1] if step else None) for step in range(8)]
    assert advice[-1].tolist() == [1, 0]


@pytest.mark.parametrize("hold", [1, 2, 100])
def test_what_a_random_operator_wastes_is_not_kept_up(hold):
    controller = mf.MFFQI(needs.GAMMA, features=32).fit(needs.log(False, hold)).controller()
    assert needs.run(lambda agents, _: controller.step(agents), 50, 10)[1].mean() < 0.02


def test_the_saving_from_stopping_it_is_not_trusted():
    with pytest.warns(mf.DataWarning, match="cost of action 1 but not its use, and always 0"):
        gain = mf.evaluate(mf.Constant(0), needs.log(), gamma=needs.GAMMA, baseline=mf.LOGGED)
    assert "follow something that the populations do not show" in gain.doubts[0]


def test_a_value_that_leaves_out_the_quota_is_not_trusted(model):
    with pytest.warns(mf.DataWarning, match="leaves out the costly actions"):
        mf.evaluate(model, needs.log(False)[:200], gamma=0.999)


def test_a_debt_pays_out_the_share_that_is_owed(model):
    quota = model.fitted_.memory.to(CPU).filter.quota
    states = torch.zeros(1, model.fitted_.memory.filter.columns).double()
    debts, taken = states.new_zeros(1, 2), [torch.tensor([-1])]
    for _ in range(200):
        debts = quota.debts(debts, taken[-1], states)
        taken.append(quota.bonuses(debts).argmax(1))
    assert_allclose(torch.cat(taken[1:]).double().mean(), quota.owed(states)[0, 1], atol=0.01)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"noise": 0.05}, (False, False, 0)),
        ({"noise": 0.05, "explore": 0.3}, (True, False, 0)),
        ({"noise": 2.0}, (False, False, 1)),
    ],
)
def test_the_clues_in_a_walk(given, expected):
    chains = chains_of(runs(**given))
    assert Clues.of(chains, chains.log)[:3] == expected
