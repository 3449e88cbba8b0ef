"""Values from logs, against exact ones."""

import itertools
import weakref
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch

import mf_scale as mf
from mf_scale.config import Config
from mf_scale.evaluation import learned
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.offline import Methods
from mf_scale.evaluation.policies import as_policy
from tests import alarms, sample_table, samples
from tests.evaluation.chain import (
    GAMMA,
    HABIT,
    MOVES,
    REWARDS,
    exact,
    independent,
    states_of,
    trajectories,
)
from tests.evaluation.together import evaluated
from tests.fake_gpu import FakeGpu


def assert_holds(result, truth, miss, width):
    """`width` is about as measured on the test's seed, and `miss` is the measured error, rounded up."""
    assert result.trusted
    assert abs(result.value - truth) < min(miss, 0.6 * width)
    assert result.high - result.low == pytest.approx(width, rel=0.05)
    assert (result.low + result.high) / 2 == pytest.approx(result.value, abs=0.025 * width)


def over_starts(values, data):
    """The mean of the states' values over a log without episodes."""
    return values[states_of(data.states.values.reshape(len(data), 4, 1))].mean()


MIXED = np.array([[0.1, 0.9], [0.8, 0.2], [1.0, 0.0], [0.5, 0.5]])
POLICIES = {
    "constant": (mf.Constant(1), np.tile([0.0, 1.0], (4, 1))),
    "logged": (mf.LOGGED, HABIT),
    "stochastic": (lambda populations: MIXED[states_of(populations)], MIXED),
    "labels": (lambda populations: states_of(populations) % 2, np.eye(2)[[0, 1, 0, 1]]),
}


@pytest.mark.parametrize(
    ("log", "bounds"),
    [
        (independent, [(0.05, 0.355), (0.05, 0.431), (0.24, 0.522), (0.06, 0.587)]),
        (trajectories, [(0.022, 0.314), (0.06, 0.434), (0.05, 0.408), (0.006, 0.506)]),
    ],
    ids=["independent", "trajectories"],
)
def test_values(log, bounds):
    data, (policies, tables) = log(), zip(*POLICIES.values(), strict=True)
    for result, table, own in zip(
        evaluated(policies, data, gamma=GAMMA), tables, bounds, strict=True
    ):
        values = exact(table)
        assert_holds(result, values[3] if log is trajectories else over_starts(values, data), *own)


def test_terminal_states():
    is_end = (0, 1, 0, 0)
    data = independent(is_end=is_end)
    result = mf.evaluate(mf.LOGGED, data, gamma=GAMMA)
    assert_holds(result, over_starts(exact(HABIT, is_end), data), 0.02, 0.352)


def test_a_policy_that_changes_as_its_deadline_nears():
    data, tables = independent(), [MIXED, MIXED, np.eye(2)[[1, 0, 0, 1]], np.eye(2)[[0, 0, 1, 1]]]
    log = EvaluationData.of(data, Config.parse({"gamma": 1, "horizon": len(tables)}), None)
    first, *later = (as_policy(lambda x, k=k: k[states_of(x)]).choices(log) for k in tables)
    (found,) = Methods(log, None).estimates([("it", replace(first, later=later))])
    values = np.zeros(4)
    for table in reversed(tables):
        values = (table * (REWARDS + MOVES @ values)).sum(1)
    assert found.method == "fitted Q-evaluation"
    assert found.value == pytest.approx(over_starts(values, data), abs=2 * found.deviation)
    assert found.deviation < 0.2


def test_one_long_episode_is_valued_over_all_its_states():
    data = trajectories(1, 600)
    result = mf.evaluate(mf.LOGGED, data, gamma=GAMMA)
    assert_holds(result, over_starts(exact(HABIT), data), 0.062, 0.364)


def test_a_model_and_its_paired_gain():
    data = independent()
    model = samples.on_the_log(GAMMA).fit(data)
    best = np.max([exact(np.eye(2)[list(each)]) for each in itertools.product((0, 1), repeat=4)], 0)
    for log, method, of_value, of_gain in (
        (data, "cross-fitted", (0.25, 0.5), (0.29, 0.507)),
        (independent(seed=1), "held-out", (0.172, 0.563), (0.24, 0.599)),
    ):
        result = mf.evaluate(model, log, baseline=mf.LOGGED)
        assert method in result.method
        assert_holds(result.policy, over_starts(best, log), *of_value)
        assert_holds(result, over_starts(best - exact(HABIT), log), *of_gain)
        assert result.value == pytest.approx(result.policy.value - result.baseline.value)


@alarms.short_log
def test_a_model_gains_nothing_over_itself(model, data):
    same = mf.evaluate(model, data, baseline=model)
    assert (same.low, same.value, same.high) == (0, 0, 0)


def test_whole_episodes_are_resampled():
    rng = np.random.default_rng(0)
    luck = rng.standard_normal(30).repeat(20)  # Unseen, and shared within an episode.
    arrays = rng.normal(size=(600, 3, 1)), [0] * 600, luck, rng.normal(size=(600, 3, 1))
    result = mf.evaluate(mf.LOGGED, mf.Transitions(*arrays, episodes=np.arange(600) // 20), gamma=0)
    assert result.high - result.low == pytest.approx(2 * 2.05 * luck.std() / 29**0.5, rel=0.25)


def test_a_log_in_which_every_step_ends_its_episode():
    rng, states, _ = scattered(300, 1)
    actions = rng.integers(2, size=300)
    rewards = states.mean(axis=(1, 2)) * (2 * actions - 1)
    data = mf.Transitions(states, actions, rewards, states, np.ones(300, bool))
    logged = mf.evaluate(mf.LOGGED, data, gamma=0)
    assert logged.high - logged.low == pytest.approx(3.92 * rewards.std() / 300**0.5, rel=0.2)
    assert mf.assess(samples.on_the_log(0.9).fit(data), data).learned.value == pytest.approx(
        0.5, abs=0.05
    )


@pytest.fixture(scope="module")
def memorised():
    """Every policy is worth 0, and this model has learned the noise by heart."""
    rng = np.random.default_rng(0)
    states, following = rng.normal(size=(2, 400, 1, 6))
    data = mf.Transitions(states, rng.integers(2, size=400), rng.normal(size=400), following)
    outer = {"name": "rbf", "lengthscale": 0.5}
    with pytest.warns(mf.DataWarning, match="each population has one"):
        model = mf.MFFQI(0.0, view="moments", outer=outer, ridge=1e-6, pessimism=0).fit(data)
    assert data.rewards[model.predict(states) == data.actions].mean() > 0.5
    return model, data


def repaid(data, rewards, rows=slice(None)):
    states, following = data.states[rows], data.next_states[rows]
    return mf.Transitions(states, data.actions[rows], rewards[rows], following)


@alarms.unsteady_refits
@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(200)])
def test_a_model_is_not_flattered_by_its_own_log(memorised, rows):
    model, data = memorised
    assert abs(mf.evaluate(model, mf.embed(data)[rows]).value) < 0.25


@alarms.unsteady_refits
def test_nor_through_its_method(memorised):
    model, data = memorised
    result = mf.evaluate(model.predict, repaid(data, data.rewards, slice(150, 0, -1)))
    assert "cross-fitted" in result.method
    assert result.low < 0 < result.high


@pytest.mark.parametrize(
    ("change", "rows"), [(lambda r: r > 0, slice(60)), (lambda r: 100 * r, slice(60, 0, -1))]
)
def test_its_own_populations_with_other_rewards_are_not_called_held_out(memorised, change, rows):
    model, data = memorised
    with pytest.warns(mf.DataWarning, match="with other rewards"):
        result = mf.evaluate(model, repaid(data, change(data.rewards), rows))
    assert "with other rewards" in result.doubts[0]
    assert "held-out" not in result.method


@alarms.lone_agents
def test_populations_that_always_recur_are_not_taken_for_the_models_own():
    def log(seed):
        rng = np.random.default_rng(seed)
        states, following = rng.integers(5, size=(2, 100, 1, 1))
        return mf.Transitions(states, rng.integers(2, size=100), rng.normal(size=100), following)

    model = mf.MFFQI(0.5, **samples.FIXED).fit(log(0))
    seen = [log(1), repaid(log(0), 3 * log(0).rewards)]
    config, encoding = Config.parse({}), model.__policy__().encoding
    prepared = [EvaluationData.of(each, config, encoding) for each in seen]
    recognise = model.fitted_.coverage.fingerprint.recognise
    assert [recognise(each.summaries, each.steps).share for each in prepared] == [0, 1]


def scattered(n, columns):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-1, 1, (2, n, 1, columns))
    return rng, *(centres + 0.1 * rng.standard_normal((2, n, 10, columns)))


def test_a_gain_that_the_kernel_cannot_see_is_not_called_zero():
    def policy(populations):
        return (np.sin(200 * populations.mean(axis=(1, 2))) > 0).astype(int)

    rng, states, following = scattered(200, 1)
    actions = rng.integers(2, size=200)
    rewards = 0.6 * (actions == policy(states)) + rng.standard_normal(200)
    data = mf.Transitions(states, actions, rewards, following)
    gain = mf.evaluate(policy, data, gamma=0.5, baseline=mf.LOGGED)
    assert_holds(gain, 0.6, 0.06, 0.546)
    assert gain.high - gain.low > 0.5  # Even with the propensities known, it would be 0.55.


@pytest.mark.parametrize("columns", [1, 4])
def test_an_untried_action_is_noticed_whatever_the_rewards_depend_on(columns):
    rng, states, following = scattered(300, columns)
    actions = rng.integers(2, size=300) * (states[:, :, 0].mean(1) < 0.6)
    rewards = actions if columns == 1 else states[:, :, -1].mean(1)
    with pytest.warns(mf.DataWarning, match="almost never took"):
        result = mf.evaluate(
            mf.Constant(1), mf.Transitions(states, actions, rewards, following), gamma=0
        )
    assert "almost never took" in result.doubts[0]


class Gated(gymnasium.Env):
    """Action 1 pays 1, and is allowed at every other step, as the context also says."""

    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.is_open = True
        return self._seen()

    def step(self, action):
        self.is_open = not self.is_open
        agents, info = self._seen()
        return agents, float(action), False, False, info

    def _seen(self):
        info = {"context": {"open": self.is_open}, "action_mask": [1, self.is_open]}
        # Equal transitions would count as copies, and all be held out together.
        return self.np_random.normal(size=(2, 1)), info


def when_open(populations):
    return populations.context[:, 0].astype(int)


def test_a_forbidden_action_is_doubted_on_a_log():
    data = mf.envs.collect(Gated(), n=120, length=10)
    with pytest.warns(mf.DataWarning, match="not allowed"):
        result = mf.evaluate(when_open, data, gamma=0.5, baseline=mf.Constant(1))
    assert result.policy.trusted
    assert result.policy.value == pytest.approx(4 / 3, abs=0.02)
    assert "always 1 takes an action that is not allowed" in result.baseline.doubts[0]


def test_rollouts_pass_the_context_and_refuse_a_forbidden_action():
    assert mf.evaluate(when_open, Gated(), gamma=0.5, episodes=2).figures() == "1.33203 (no spread)"
    with pytest.raises(mf.InputError, match="forbids there"):
        mf.evaluate(mf.Constant(1), Gated(), gamma=0.5)


@alarms.short_log
@pytest.mark.skipif(torch.cuda.is_available(), reason="it simulates a GPU")
def test_a_default_device_and_a_model_from_another_machine(monkeypatch):
    pytest.importorskip("triton")
    data, options = independent(40), {"backend": "torch", "solver": "cg", **samples.FIXED}
    with FakeGpu(monkeypatch), torch.device("cuda"):
        model = mf.MFFQI(GAMMA, **options).fit(data)
        assert not model.decide(data.states).flagged.all()
        on_gpu = mf.evaluate(model, data)
    monkeypatch.undo()
    model = mf.MFFQI(GAMMA, **options).fit(data)
    model.settings_["backend"] = "one that this machine lacks"
    assert mf.evaluate(model, data).value == pytest.approx(on_gpu.value, abs=1e-3)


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
    with pytest.warns(mf.DataWarning, match="unlike those"):
        assert "unlike those" in " ".join(mf.evaluate(mf.LOGGED, data, gamma=0.9).doubts)


@alarms.few_agents
@alarms.short_log
def test_tables_with_other_categories():
    def log(seed, zones):
        table = sample_table.frame(runs=12, seed=seed)
        return sample_table.read(
            table.assign(zone=np.resize(zones, len(table))), state=["x", "zone"]
        )

    model = sample_table.fit(log(0, ["a", "b", "c"]))
    result = mf.evaluate(model, log(1, ["c", "b"]))
    by_function = mf.evaluate(
        lambda x: model.decide(x), log(1, ["c", "b"]), gamma=0.8, baseline=model
    )
    assert "held-out" in result.method
    assert by_function.high - by_function.low + abs(by_function.value) < 1e-6


def test_rollouts():
    env = mf.envs.make("herding", agents=20)
    result = mf.evaluate(mf.Constant(0), env, baseline=lambda x: np.ones(len(x)), episodes=300)
    assert_holds(result, env.value(0) - env.value(1), 0.01, 0.33)
    wrapped = gymnasium.Wrapper(env)
    assert_holds(
        mf.evaluate(mf.Constant(0), wrapped, gamma=0.5, episodes=400),
        mf.envs.make("herding", gamma=0.5).value(0),
        0.055,
        0.089,
    )


@pytest.mark.parametrize(
    ("policy", "gamma", "message"),
    [
        (mf.LOGGED, None, "gamma is needed"),
        (1, 0.5, r"mf.Constant\(label\)"),
        (mf.Constant("up"), 0.5, "no action 'up'"),
        (mf.MFFQI(), 0.5, "not fitted"),
        (lambda x: np.ones((len(x), 2)), 0.5, "add up to 1"),
        (mf.Constant, 0.5, "the class Constant itself"),
        (mf.MFFQI, 0.5, "the class MFFQI itself"),
        (lambda x: [[1], [1, 0]], 0.5, "different lengths"),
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


@alarms.short_log
def test_a_wrapper_that_forwards_attributes_is_evaluated_as_the_function_it_is(model, data):
    class Guarded:
        def __getattr__(self, name):
            return getattr(model, name)

        def __call__(self, populations):
            return np.ones(len(populations), int)

    found, constant = (mf.evaluate(each, data, gamma=0.5) for each in (Guarded(), mf.Constant(1)))
    assert (found.name, found.value) == ("the given function", pytest.approx(constant.value))


@alarms.short_log
def test_cross_fitting_holds_one_refit_at_a_time(model, data, monkeypatch):
    prepare, alive, counts = learned.prepare_backup, weakref.WeakSet(), []

    def counting(*arguments, **options):
        counts.append(len(alive))
        alive.add(system := prepare(*arguments, **options))
        return system

    monkeypatch.setattr(learned, "prepare_backup", counting)
    mf.evaluate(model, data)
    assert counts == [0, 0, 0]


def test_a_function_finds_a_tables_columns_by_name():
    table, seen = sample_table.frame(), []
    table = table.assign(zone=np.resize(["a", "b", "b"], len(table)), w=table.x.abs(), hour=table.t)

    def policy(populations):
        assert populations.column_names == ["y", "zone=a", "zone=b"]
        seen.append([populations.means(name) for name in ("y", "hour")])
        with pytest.raises(mf.InputError, match=r"no column 'x'; give one of \['y'"):
            populations.means("x")
        return ["heat"] * len(populations)

    data = sample_table.read(table, state=["y", "zone"], weight="w", context=["hour"])
    with pytest.warns(mf.DataWarning, match="first states of only 4 episodes"):
        mf.evaluate(policy, data, gamma=0.5)
    expected = [(np.average(g.y, weights=g.w), t) for (_, t), g in table.groupby(["run", "t"])]
    np.testing.assert_allclose(np.concatenate(seen, axis=1).T, expected, atol=1e-6)
