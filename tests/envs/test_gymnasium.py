"""The simulators as Gymnasium environments, and logging from anyone's."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import mf_scale as mf
from tests import samples
from tests.sample_table import fit


class Countdown(gymnasium.Env):
    """Action 2 takes one agent away. It writes every observation into the same array."""

    action_space = gymnasium.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        self.agents, self.left = np.zeros((3, 1)), 3
        return self.agents, self.info()

    def step(self, action):
        self.agents += 1
        self.left -= action == 2
        is_late = bool(self.agents[0, 0] == 4)
        return self.agents[: self.left], action, not self.left, is_late, self.info()

    def info(self):
        return {"action_mask": [self.left < 3, 1, 0], "context": self.left}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*mf.envs.NAMES, "air_conditioners"])
def test_the_checker_has_no_complaint(name):
    env = mf.envs.make(name, agents=20, length=3)
    check_env(env)
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]


def test_steps_follow_the_process_whose_value_is_known():
    env = mf.envs.make("herding", gamma=0.5, agents=50, length=10)
    returns = mf.collect(env, 1, episodes=300).rewards.reshape(300, 10) @ 0.5 ** np.arange(10)
    assert returns.mean() == pytest.approx(env.value(1), abs=3 * returns.std() / 300**0.5)


def test_terminated_and_truncated_stay_apart():
    ended = mf.collect(Countdown(), 2, episodes=2)
    assert ended.terminals.tolist() == [False, False, True] * 2
    assert ended.states.sizes.tolist() == [3, 2, 1] * 2
    cut = mf.collect(Countdown(), lambda agents: 2 if len(agents) == 3 else 1, n=6)
    assert not cut.terminals.any()
    assert cut.rewards.tolist() == [2, 1, 1, 1, 2, 1]
    assert cut.next_states.values[cut.next_states.offsets[:-1], 0].tolist() == [1, 2, 3, 4, 1, 2]
    assert cut.states.context[:, 0].tolist() == [3, 2, 2, 2, 3, 2]


def test_masks_bind_random_play_and_models():
    data = mf.collect(Countdown(), n=60)
    assert set(data.actions) == {1, 2}
    assert set(data.actions[data.states.sizes == 3]) == {2}
    model = samples.on_the_log(0.9).fit(data)
    assert mf.collect(Countdown(), model, episodes=1).actions[0] == 2


class Altered(Countdown):
    """Gives these instead of its own reward, info or terminal observation."""

    def __init__(self, **changes):
        self.changes = changes

    def step(self, action):
        seen, reward, ended, *rest = super().step(action)
        seen = self.changes.get("last", seen) if ended else seen
        return seen, self.changes.get("reward", reward), ended, *rest

    def info(self):
        return super().info() | self.changes


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (Altered(reward=np.ones(3)), 2, r"reward has shape \(3,\)"),
        (Altered(reward=None), 2, "None as the reward"),
        (Altered(context="night"), 2, "dict of numbers"),
        (Altered(action_mask=[1, 1]), None, "2 flags.*3 actions"),
        (Countdown(), 1, r"chose 1, which info.*forbids there; choose among \[2\]"),
        (Countdown(), 7, "from 1 to 3"),
        (Countdown, None, "give an instance"),
    ],
)
def test_odd_answers_are_explained(env, policy, message):
    with pytest.raises(mf.InputError, match=message):
        mf.collect(env, policy, episodes=1)


@pytest.mark.parametrize("policy", [mf.Constant(2), lambda agents: 2.0])
def test_other_forms_of_answers(policy):
    env = Altered(reward=np.array([0.5]), context={"b": 1, "a": 7}, last=np.full((2, 1), np.nan))
    data = mf.collect(env, policy, episodes=1)
    assert (data.actions.tolist(), data.rewards.tolist()) == ([2] * 3, [0.5] * 3)
    assert data.terminals.tolist() == [False, False, True]
    assert data.states.context.tolist() == [[7, 1]] * 3


def test_a_model_whose_actions_are_words():
    states = np.random.default_rng(0).normal(size=(20, 3, 1))
    states = mf.Populations(states, context=np.arange(20) % 4)
    model = fit(mf.Transitions(states, ["keep", "take"] * 10, [1, 0] * 10, states))
    env = Countdown()
    with pytest.raises(mf.InputError, match=r"action is 'keep'.*action_names"):
        mf.collect(env, model, episodes=1)
    env.action_names = "keep", "take", "other"
    assert mf.collect(env, model, n=2).actions.tolist() == [2, 1]


def test_the_fleet_takes_the_usual_arguments():
    env = mf.envs.make("air_conditioners", gamma=0.1)
    assert len(env.sample(5, 5, device="cpu")) == 5
    assert env.value(mf.Constant(1), episodes=1, agents=5) == env.value(1, episodes=1, agents=5)


def test_collect_is_seeded():
    env = mf.envs.make("economy", agents=5)
    first, again, other = (mf.collect(env, n=8, seed=seed).states.values for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("env", "message"),
    [("CartPole-v1", r"shape \(4,\).*\(agents, d\)"), (None, "Gymnasium environment")],
)
def test_other_environments_are_refused(env, message):
    with pytest.raises(mf.InputError, match=message):
        mf.collect(env and gymnasium.make(env))


def test_the_fleet_can_be_steered():
    env = mf.envs.make("air_conditioners")
    model = mf.MFFQI(env.gamma).fit(env.sample(2000, 100))
    learned, *constant = (env.value(each, episodes=12, agents=100) for each in (model, 0, 1, 2))
    assert learned > max(constant) + 0.1


def test_a_wrapped_simulator_agrees_with_the_bare_one():
    env = mf.envs.make("herding", gamma=0.5, agents=20, render_mode=None)
    wrapped = gymnasium.make(env.spec, render_mode=None)
    bare, stepped = (mf.evaluate(mf.Constant(0), each, episodes=40) for each in (env, wrapped))
    assert stepped.low < bare.value < stepped.high


@pytest.mark.parametrize("limit", [{"length": 3}, {"max_episode_steps": 3}])
def test_a_truncated_evaluation_says_so(limit):
    env = gymnasium.make(mf.envs.make("herding", agents=20).spec, **limit)
    with pytest.warns(mf.DataWarning, match="cut short.* 73% .* 66 steps"):
        assert not mf.evaluate(mf.Constant(0), env, episodes=2).trusted


def test_an_episode_that_terminates_is_not_cut_short():
    assert mf.evaluate(mf.Constant(2), Countdown(), gamma=0.9, episodes=2).trusted
