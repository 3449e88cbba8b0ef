"""Values in fitted dynamics, against exact ones."""

import numpy as np
import pytest

import mf_scale as mf
from mf_scale.evaluation import offline
from mf_scale.evaluation.results import Estimate
from tests.evaluation import walk
from tests.evaluation.walk import GAMMA, PUSH, exact

GAIN = exact(PUSH) - exact(-PUSH)


def gain_on(data):
    return mf.evaluate(mf.Constant(1), data, gamma=GAMMA, baseline=mf.Constant(0))


def test_sampling_noise_does_not_shrink_a_gain():
    gain = gain_on(walk.log(1500, 4, noise=0.3))
    assert (gain.method, gain.trusted) == ("fitted dynamics", True)
    assert gain.value == pytest.approx(GAIN, abs=0.5)  # Without the correction, it is 3.4.
    assert gain.low < GAIN < gain.high < gain.low + 4
    assert gain.policy.low < exact(PUSH) < gain.policy.high


def test_without_dynamics_the_interval_allows_for_the_bias_from_noise(monkeypatch):
    monkeypatch.setattr(offline, "MOST_GAMMA", 0)
    gain = gain_on(walk.log(3000, 1, noise=0.5))
    assert gain.method == "fitted Q-evaluation"
    assert gain.low < GAIN < gain.high
    assert gain.value < GAIN - 0.5


def test_a_policy_that_follows_something_else_than_the_coordinates_is_evaluated_directly():
    def policy(populations):
        return (np.sin(500 * populations.mean(axis=(1, 2))) > 0).astype(int)

    gain = mf.evaluate(policy, walk.log(100, 4, noise=0.1), gamma=GAMMA, baseline=mf.LOGGED)
    assert (gain.policy.method, gain.baseline.method) == ("fitted Q-evaluation", "fitted dynamics")
    assert gain.low < 0 < gain.high
    assert gain.baseline.low < exact(0, PUSH**2) < gain.baseline.high


def steered(choose, episodes, length, has_clock):
    """Steps without any noise, from -1."""
    x, rows = np.full(episodes, -1.0), []
    for time in range(length + 1):
        agents = x[:, None, None] + np.linspace(-0.3, 0.3, 25)[:, None]
        clock = np.full((episodes, 1), time * has_clock)
        actions = choose(mf.Populations(agents, context=clock))
        rows.append((agents, clock, actions, -((x - 0.5) ** 2), np.arange(episodes)))
        x = 0.8 * x + 0.3 * (actions - 1)
    return list(map(np.concatenate, zip(*rows, strict=True)))


@pytest.mark.parametrize("has_clock", [False, True])
def test_an_interval_allows_for_what_lies_between_the_anchors(has_clock):
    def policy(populations):
        is_late = populations.means("context 0") >= has_clock
        return is_late * np.where(populations.means("column 0") < 0.2, 2, 1)

    rng = np.random.default_rng(0)
    agents, clock, *rest, episodes = steered(
        lambda x: rng.integers(3, size=len(x)), 30, 20, has_clock
    )
    populations = mf.Populations(agents, context=clock)
    data = mf.Transitions.from_trajectories(populations, *rest, episodes=episodes)
    found = mf.evaluate(policy, data, gamma=GAMMA)
    assert found.low < steered(policy, 1, 60, has_clock)[3] @ GAMMA ** np.arange(61) < found.high
    assert found.high - found.low < 0.5


def delayed(choose, episodes, length):
    """A push acts one step late."""
    rng, rows = np.random.default_rng(0), []
    x, pending = np.resize([-1.0, 1.0], episodes), 0
    for _ in range(length + 1):
        agents = x[:, None, None] + 0.5 * rng.standard_normal((episodes, 50, 1))
        actions = choose(agents)
        rows.append((agents, actions, -(x**2), np.arange(episodes)))
        x, pending = 0.8 * x + pending + 0.2 * rng.standard_normal(episodes), 0.5 * (actions - 1)
    return list(map(np.concatenate, zip(*rows, strict=True)))


def test_a_controller_is_valued_with_its_memory():
    rng = np.random.default_rng(1)
    *columns, episodes = delayed(lambda x: rng.integers(3, size=len(x)), 50, 12)
    data = mf.Transitions.from_trajectories(*columns, episodes=episodes)
    model = mf.MFFQI(GAMMA).fit(data)
    rewards = delayed(model.controller().step, 200, 20)[2].reshape(21, -1)
    truth, gain = (
        rewards.mean(1) @ GAMMA ** np.arange(21),
        mf.evaluate(model, data, baseline=mf.LOGGED),
    )
    assert gain.policy.value == pytest.approx(truth, abs=0.2)
    assert gain.policy.low < truth < gain.policy.high
    assert gain.low > 0.5


def test_a_policy_that_leaves_the_log_is_doubted():
    with pytest.warns(mf.DataWarning, match="always 1 leads to populations unlike"):
        found = mf.evaluate(mf.Constant(1), mf.envs.make("herding").sample(400, 100), gamma=0.9)
    assert found.method == "fitted dynamics"


@pytest.mark.parametrize(
    ("gap", "deviation", "doubts"), [(1.9, 0.6, 0), (2.5, 1.616, 0), (4, 3.516, 1)]
)
def test_a_second_estimate_widens_the_first_and_then_casts_doubt(gap, deviation, doubts):
    modelled, direct = (
        Estimate("it", value, np.zeros(9), {str(error): np.array([error])}, "", [], "")
        for value, error in ((0, 0.6), (gap, 0.8))
    )
    found = offline._checked(modelled, direct.less(modelled), "")
    assert (found.value, len(found.doubts)) == (0, doubts)
    assert found.deviation == pytest.approx(deviation, abs=1e-3)


def test_a_disagreement_that_two_policies_share_leaves_their_gain_alone():
    def checked(gap):
        modelled = Estimate("it", 0, np.zeros(9), {}, "", [], "")
        return offline._checked(modelled, modelled._replace(value=gap), "")

    assert checked(3).less(checked(3)).deviation == 0
    assert checked(3).less(checked(-1)).deviation == 4
