"""Values from logs, against exact ones."""

import itertools

import gymnasium
import numpy as np
import pytest

import mf_scale as mf
from tests import tables

GAMMA = 0.7
# A chain of four states. MOVES[s, a] is the next state's distribution.
MOVES = np.random.default_rng(0).dirichlet(np.ones(4) / 2, size=(4, 2))
REWARDS = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 0.5], [-1.0, 0.0]])
HABIT = np.array([[0.7, 0.3], [0.5, 0.5], [0.3, 0.7], [0.6, 0.4]])


def exact(policy, is_end=(0, 0, 0, 0)):
    """Each state's value, for (4, 2) probabilities."""
    moves = np.einsum("sa,sat->st", policy, MOVES) * np.logical_not(is_end)
    return np.linalg.solve(np.eye(4) - GAMMA * moves, (policy * REWARDS).sum(1))


def agents_of(states, rng):
    return states[:, None, None] + 0.05 * rng.standard_normal((len(states), 4, 1))


def states_of(populations):
    return populations.mean(axis=(1, 2)).round().astype(int)


def step(states, rng, habit=HABIT):
    actions = (rng.random(len(states)) > habit[states, 0]).astype(int)
    following = (rng.random((len(states), 1)) > MOVES[states, actions].cumsum(1)).sum(1)
    return actions, REWARDS[states, actions] + 0.3 * rng.standard_normal(len(states)), following


def independent(n=600, seed=0, habit=HABIT, is_end=(0, 0, 0, 0)):
    rng = np.random.default_rng(seed)
    states = rng.integers(4, size=n)
    actions, rewards, following = step(states, rng, habit)
    ends = np.array(is_end)[following]
    return mf.Transitions(agents_of(states, rng), actions, rewards, agents_of(following, rng), ends)


def trajectories(episodes=60, length=10, seed=0):
    """They all begin in state 3."""
    rng, states, rows = np.random.default_rng(seed), np.full(episodes, 3), []
    for _ in range(length + 1):
        actions, rewards, following = step(states, rng)
        rows.append((agents_of(states, rng), actions, rewards, np.arange(episodes)))
        states = following
    *columns, labels = map(np.concatenate, zip(*rows, strict=True))
    return mf.Transitions.from_trajectories(*columns, episodes=labels)


def assert_holds(result, truth, width):
    """With room, so that no seed has to be lucky."""
    assert result.trusted
    assert result.low < result.value < result.high < result.low + width
    assert abs(result.value - truth) < 0.8 * (result.high - result.low)


MIXED = np.array([[0.1, 0.9], [0.8, 0.2], [1.0, 0.0], [0.5, 0.5]])
POLICIES = {
    "constant": (mf.Constant(1), np.tile([0.0, 1.0], (4, 1))),
    "logged": (mf.LOGGED, HABIT),
    "stochastic": (lambda populations: MIXED[states_of(populations)], MIXED),
    "labels": (lambda populations: states_of(populations) % 2, np.eye(2)[[0, 1, 0, 1]]),
}


@pytest.mark.parametrize("name", POLICIES)
def test_values(name):
    policy, table = POLICIES[name]
    assert_holds(mf.evaluate(policy, independent(), gamma=GAMMA), exact(table).mean(), 0.8)
    assert_holds(mf.evaluate(policy, trajectories(), gamma=GAMMA), exact(table)[3], 0.8)


def test_terminal_states():
    is_end = (0, 1, 0, 0)
    result = mf.evaluate(mf.LOGGED, independent(is_end=is_end), gamma=GAMMA)
    assert_holds(result, exact(HABIT, is_end).mean(), 0.5)


def test_one_long_episode_is_valued_over_all_its_states():
    data = trajectories(1, 600)
    visited = states_of(data.states.values.reshape(600, 4, 1))
    assert_holds(mf.evaluate(mf.LOGGED, data, gamma=GAMMA), exact(HABIT)[visited].mean(), 0.9)


def test_a_model_and_its_paired_gain():
    data = independent()
    model = mf.MFFQI(GAMMA).fit(data)
    best = max(exact(np.eye(2)[list(each)]).mean() for each in itertools.product((0, 1), repeat=4))
    own, other = (
        mf.evaluate(model, log, baseline=mf.LOGGED) for log in (data, independent(seed=1))
    )
    assert "cross-fitted" in own.method
    assert "held-out" in other.method
    for result in (own, other):
        assert_holds(result.policy, best, 0.8)
        assert_holds(result, best - exact(HABIT).mean(), 0.8)
    same = mf.evaluate(model, data, baseline=model)
    assert (same.low, same.value, same.high) == (0, 0, 0)


def test_whole_episodes_are_resampled():
    rng = np.random.default_rng(0)
    luck = rng.standard_normal(30).repeat(20)  # Unseen, and shared within an episode.
    arrays = rng.normal(size=(600, 3, 1)), [0] * 600, luck, rng.normal(size=(600, 3, 1))
    result = mf.evaluate(mf.LOGGED, mf.Transitions(*arrays, episodes=np.arange(600) // 20), gamma=0)
    assert result.high - result.low == pytest.approx(2 * 2.05 * luck.std() / 29**0.5, rel=0.25)


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(200)])
def test_a_model_is_not_flattered_by_its_own_log(rows):
    """Every policy is worth 0, and this model has learned the noise by heart."""
    rng = np.random.default_rng(0)
    states, following = rng.normal(size=(2, 400, 1, 6))
    batch = mf.embed(
        mf.Transitions(states, rng.integers(2, size=400), rng.normal(size=400), following)
    )
    outer = {"name": "rbf", "lengthscale": 0.5}
    model = mf.MFFQI(0.0, view="moments", outer=outer, ridge=1e-6, pessimism=0).fit(batch)
    agrees = model.predict(states) == batch._steps.action
    assert batch._steps.reward[agrees].mean() > 0.5
    assert abs(mf.evaluate(model, batch[rows]).value) < 0.25


def test_an_action_that_the_log_avoided_there_is_not_trusted():
    habit = np.array([[0.5, 0.5], [0.5, 0.5], [1.0, 0.0], [0.999, 0.001]])
    data = independent(habit=habit)
    with pytest.warns(mf.DataWarning, match="cannot be trusted.*almost never took.*mostly 1"):
        result = mf.evaluate(mf.Constant(1), data, gamma=GAMMA, baseline=mf.Constant(0))
    assert (result.trusted, result.policy.trusted, result.baseline.trusted) == (False, False, True)
    assert "cannot be trusted" in str(result)


def test_leaving_the_log_is_not_trusted():
    states = np.random.default_rng(0).uniform(size=(300, 1, 1))
    data = mf.Transitions(states, [0] * 300, states[:, 0, 0], states + 0.6)
    assert "unlike those" in " ".join(mf.evaluate(mf.LOGGED, data, gamma=0.9).doubts)


def test_tables_with_other_categories():
    def log(seed, zones):
        table = tables.frame(runs=12, seed=seed)
        return tables.read(table.assign(zone=np.resize(zones, len(table))), state=["x", "zone"])

    model = tables.fit(log(0, ["a", "b", "c"]))
    result = mf.evaluate(model, log(1, ["c", "b"]))
    by_function = mf.evaluate(model.predict, log(1, ["c", "b"]), gamma=0.8, baseline=model)
    assert "held-out" in result.method
    assert by_function.high - by_function.low + abs(by_function.value) < 1e-6


def test_rollouts():
    env = mf.envs.make("herding", agents=20)
    result = mf.evaluate(mf.Constant(0), env, baseline=lambda x: np.ones(len(x)), episodes=300)
    assert_holds(result, env.value(0) - env.value(1), 1.2)
    wrapped = gymnasium.Wrapper(env)
    assert_holds(
        mf.evaluate(mf.Constant(0), wrapped, gamma=0.5),
        mf.envs.make("herding", gamma=0.5).value(0),
        0.4,
    )


@pytest.mark.parametrize(
    ("policy", "gamma", "message"),
    [
        (mf.LOGGED, None, "gamma is needed"),
        (1, 0.5, r"mf.Constant\(label\)"),
        (mf.Constant("up"), 0.5, "no action 'up'"),
        (mf.MFFQI(), 0.5, "not fitted"),
        (lambda x: np.ones((len(x), 2)), 0.5, "add up to 1"),
        (lambda x: np.ones((len(x), 3)), 0.5, "gave shape"),
        (lambda x: np.full(len(x), 7), 0.5, "chose 7"),
    ],
)
def test_bad_policies(policy, gamma, message):
    with pytest.raises(mf.InputError, match=message):
        mf.evaluate(policy, independent(40), gamma=gamma)


def test_embedded_batches_that_cannot_serve(model):
    batch = mf.embed(independent(40))
    with pytest.raises(mf.InputError, match="needs the agents"):
        mf.evaluate(states_of, batch, gamma=0.5)
    with pytest.raises(mf.InputError, match="another scaling"):
        mf.evaluate(model, batch)
