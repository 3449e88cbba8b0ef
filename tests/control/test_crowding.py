"""Crowding along 12 places, against the reward that made the log. Nothing is planned."""

import numpy as np
import pytest
import torch

import mf_scale as mf
from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import Interference
from mf_scale.control.sums import RewardUnits, StepSums, sum_steps
from mf_scale.runtime.memory import Budget
from mf_scale.storage.records import from_tree, to_tree

STEPS, AGENTS, PLACES = 150, 400, np.arange(12)
NEAR = np.exp(-np.square(PLACES[:, None] - PLACES) / 2) * 12 / 2.5
TAKES = np.array([0, 1])


def density(joint):
    return (joint.sum(2) @ NEAR)[:, :, None]


# From (m, place, action) laws to each agent's reward.
CROWDS = {
    "linear": lambda joint: -density(joint),
    "logarithmic": lambda joint: -np.log(density(joint) + 0.1),
    "shared": lambda joint: (1 + PLACES[:, None] / 4) / (density(joint) + 0.5),
    "threshold": lambda joint: -np.tanh(4 * (density(joint) - 1.2)),
    "among takers": lambda joint: -2 * density(joint * TAKES) * TAKES,
}
OTHERS = {
    "nothing": lambda joint: 0 * joint,
    "a price": lambda joint: -3 * joint[:, :, 1].sum(1)[:, None, None] ** 2 * TAKES,
    "a stock": lambda joint: np.exp(-joint[:, :, 1] @ PLACES / 3)[:, None, None] * PLACES[:, None],
}


def laws(rng, drift=1.0):
    shares = np.exp(
        0.3 * rng.normal(size=(STEPS, 12)) @ NEAR / 4.8 + rng.normal(size=(STEPS, 1)) * PLACES / 12
    )
    taken = 1 / (1 + np.exp(-drift * rng.normal(size=(STEPS, 2)) @ [PLACES**0, PLACES / 6 - 1]))
    return (shares / shares.sum(1, keepdims=True))[:, :, None] * np.stack([1 - taken, taken], 2)


def fitted(reward, drift=1.0, noise=0.3):
    """The fitted effects, and the features of each place."""
    rng = np.random.default_rng(0)
    joint = laws(rng, drift)
    places, actions = np.divmod([rng.choice(24, AGENTS, p=each.ravel()) for each in joint], 2)
    means = (reward(joint) + 0 * joint)[np.arange(STEPS)[:, None], places, actions]
    rewards, states = (
        means + places / 6 + noise * rng.normal(size=means.shape),
        places[..., None] * 1.0,
    )
    data = mf.AgentTransitions(states, actions, rewards, states)
    features = AgentFeatures.fit(data.read(np.arange(0, STEPS * AGENTS, 16)), 2, 0, 1 / AGENTS)
    memory = Budget.parse("1GiB", torch.device("cpu"))
    parts = sum_steps(data, np.arange(STEPS), features, RewardUnits(0, 1), memory)
    sums = StepSums(*map(torch.cat, zip(*parts, strict=True)))
    return Interference.fit(sums, features, has_rewards=True), features(
        torch.arange(12.0).double()[:, None]
    )


@pytest.mark.parametrize(("name", "drift"), [*((name, 1) for name in CROWDS), ("shared", 0)])
def test_the_reward_is_right_in_new_populations(name, drift):
    effects, places = fitted(CROWDS[name], drift)
    joint, crowding = (
        laws(np.random.default_rng(1)),
        from_tree(Interference, to_tree(effects)).quadratic,
    )
    found = (crowding.own_weights(torch.from_numpy(joint).mT @ places) @ places.T).mT.numpy()
    truth = CROWDS[name](joint) + 0 * joint
    # Each agent's usual reward is fitted elsewhere.
    assert (found - truth).var(0).mean() < 0.06 * truth.var(0).mean()


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("name", OTHERS)
def test_other_effects_are_not_taken_for_crowding(name, noise):
    assert not fitted(OTHERS[name], noise=noise)[0].quadratic.is_curved
