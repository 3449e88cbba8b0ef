"""Numeric actions, against problems whose best action is known."""

from inspect import signature

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.data.spaces import describe_space, rebuild_space
from mf_scale.kernels.stationary import RBF
from mf_scale.ridge.basis import Basis
from mf_scale.ridge.factored import FactoredKernel
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import Uncertainty

SPACE = Tuple([Box(0, 10, (1,)), Discrete(2)])
CENTRES = np.linspace(-0.8, 0.8, 8)


def crowd(centres, agents=60, seed=0):
    return centres[:, None, None] + 0.2 * np.random.default_rng(seed).normal(
        size=(len(centres), agents, 1)
    )


def payoff(centres, actions):
    """The best dial is 5 + 4 x, and the switch pays where x is positive."""
    return -((actions[:, 0] / 5 - 1 - 0.8 * centres) ** 2) + actions[:, 1] * centres


def log(count=400, low=0, high=10, seed=0):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(-1, 1, count)
    actions = np.column_stack([rng.uniform(low, high, count), rng.integers(2, size=count)])
    rewards = payoff(centres, actions) + 0.05 * rng.normal(size=count)
    after = crowd(0.5 * centres + rng.uniform(-0.5, 0.5, count), seed=seed + 2)
    return {
        "states": crowd(centres, seed=seed + 1),
        "actions": actions,
        "rewards": rewards,
        "next_states": after,
    }


@pytest.fixture(scope="module", params=["latent", "moments"])
def model(request):
    return mf.MFFQI(0.5, action_space=SPACE, view=request.param, features=32).fit(
        mf.Transitions(**log())
    )


def test_it_finds_the_continuous_optimum(model):
    found = model.predict(crowd(CENTRES, 2000))
    assert_allclose(found[:, 0], 5 + 4 * CENTRES, atol=0.8)
    assert np.abs(found[:, 0] - 5 - 4 * CENTRES).mean() < 0.5
    assert_array_equal(found[:, 1], CENTRES > 0)
    assert_array_equal(found, model.actions_[model.q_values(crowd(CENTRES, 2000)).argmax(1)])
    assert not model.summary()["warnings"]


def test_a_margin_is_over_a_clearly_different_action(model):
    population = crowd(np.array([0.7]), 2000)
    decided, why = model.decide(population), model.explain(population)
    assert not decided.flagged[0]
    assert decided.margin[0] == pytest.approx((2.75 / 5) ** 2, abs=0.15)
    assert (why.margin, why.action) == (pytest.approx(decided.margin[0]), tuple(decided.action[0]))
    assert repr(why).startswith("lever 0=")
    assert_allclose(
        model.decide(population + 9, fallback=(np.array([2.0]), 1)).action, [[2, 1]], atol=0.2
    )


def test_it_is_saved_and_its_settings_repeat_it(model, tmp_path):
    model.save(tmp_path / "levers.mf")
    loaded, probes = mf.load(tmp_path / "levers.mf"), crowd(CENTRES)
    assert loaded.action_space == SPACE
    assert_array_equal(loaded.predict(probes), model.predict(probes))
    mf.embed(mf.Transitions(**log()), features=32, out=tmp_path / "batch.mf")
    again = mf.MFFQI(**loaded.settings_).fit(mf.load(tmp_path / "batch.mf"))
    assert_allclose(again.q_values(probes), model.q_values(probes), atol=1e-2)


def test_it_keeps_to_the_logged_range():
    logs = (mf.Transitions(**log(200, 3, 6, seed)) for seed in (0, 3, 6))
    models = (mf.MFFQI(0, action_space=SPACE, features=32).fit(each) for each in logs)
    dials = np.array([model.predict(crowd(CENTRES))[:, 0] for model in models])
    for low, high in zip(dials.min(1), dials.max(1), strict=True):
        assert 3 <= low < 3.6 < 5.6 < high <= 6
    assert dials.min(1).mean() < 3.4


def test_a_discrete_levers_values_need_no_order():
    rng = np.random.default_rng(0)
    actions, states = rng.integers([6, 3], size=(600, 2)), crowd(rng.uniform(-1, 1, 600))
    rewards = np.array([0, 1, -1, 2, 0, 1])[actions[:, 0]] - (actions[:, 1] - 1) ** 2
    rewards = rewards + states.mean((1, 2))
    data = mf.Transitions(states, actions, rewards, states)
    model = mf.MFFQI(0, action_space=MultiDiscrete([6, 3]), features=32).fit(data)
    assert_array_equal(model.predict(states[:20]), [[3, 1]] * 20)


def test_evaluation_finds_the_true_values(tmp_path):
    data = mf.Transitions(**log())
    model = mf.MFFQI(0, action_space=SPACE, features=32).fit(data)
    report = mf.assess(model, data)
    assert "cross-fitted" in report.learned.method
    assert (report.decision, report.learned.value) == ("deploy", pytest.approx(0.25, abs=0.05))
    report.save(tmp_path / "report.html")
    assert "lever 0=" in (tmp_path / "report.html").read_text()

    def half_way(populations):
        return np.column_stack([5 + 2 * populations.mean((1, 2)), np.zeros(len(populations))])

    gain = mf.evaluate(half_way, data, gamma=0, baseline=mf.Constant([5, 0]))
    assert gain.trusted
    assert gain.value == pytest.approx((0.8**2 - 0.4**2) / 3, abs=0.03)
    with pytest.raises(mf.InputError, match="there is no action"):
        mf.evaluate(mf.Constant([50, 0]), data, gamma=0)


def table():
    rng = np.random.default_rng(0)
    steps = pd.DataFrame(
        {"t": range(301), "x": rng.uniform(-1, 1, 301), "dial": rng.uniform(0, 10, 301)}
    )
    steps["switch"], steps["may"] = rng.integers(2, size=301), steps.t % 2 == 0
    steps["gain"] = payoff(steps.x, steps[["dial", "switch"]].to_numpy())
    return steps.loc[steps.index.repeat(2)]


def test_a_table_has_a_column_for_each_lever(tmp_path):
    frame, roles = table(), {"step": "t", "state": "x", "reward": "gain"}
    frame.assign(switch=np.where(frame.switch, "On", "off")).to_csv(
        tmp_path / "log.csv", sep=";", decimal=","
    )
    for source in (frame, tmp_path / "log.csv"):
        found = mf.read_table(source, action=["dial", "switch"], **roles)
        assert_allclose(found.actions, frame[["dial", "switch"]][:-2:2])
        assert_allclose(mf.read_table(source, action="dial", **roles).actions, frame.dial[:-2:2])
    late = mf.read_table(frame, action=["dial", "switch"], late="action", **roles)
    assert_allclose(late.actions, frame[["dial", "switch"]][2::2])
    with pytest.raises(mf.InputError, match=r"'switch'.*take numbers"):
        mf.read_table(frame.assign(switch="high"), action=["dial", "switch"], **roles)


@pytest.mark.filterwarnings("ignore:Too few agents")
def test_a_mask_is_on_a_levers_values():
    roles = {"step": "t", "state": "x", "reward": "gain", "action": ["dial", "switch"]}
    roles["allowed"] = {"switch=1": "may"}
    with pytest.raises(mf.InputError, match="forbids 'switch=1'"):
        mf.read_table(table(), **roles)
    model = mf.MFFQI(0, features=32).fit(mf.read_table(table(), **roles, allowed_binds="policy"))
    query = pd.DataFrame({"t": [0, 0, 1, 1], "x": 0.5, "may": [True, True, False, False]})
    assert_allclose(model.predict(query), [[7, 1], [7, 0]], atol=0.6)
    assert_array_equal(model.predict(query, allowed=[[1, 0], [0, 1]])[:, 1], [0, 1])


@pytest.mark.parametrize(
    ("space", "columns", "message"),
    [
        (Box(0, 10, (3,)), [0, 1], "has 3 levers, but the logged actions have 2"),
        (Tuple([Discrete(2), Box(0, 10, (1,))]), [0, 1], "where action_space takes whole numbers"),
        (Box(0, 5, (2,)), [0, 1], "takes numbers from 0 to 5"),
        (Dict(), [0, 1], "give Gymnasium's Box"),
        (Box(0, 10, (6,)), [0] * 6, "more than 256 combinations"),
        (None, [0], "give action_space="),
    ],
)
def test_a_space_that_does_not_suit_the_log_is_refused(space, columns, message):
    arrays = log(300)
    data = mf.Transitions(**arrays | {"actions": arrays["actions"][:, columns]})
    with pytest.raises(mf.InputError, match=message):
        mf.MFFQI(0, action_space=space).fit(data)


@pytest.mark.parametrize(
    "space",
    [
        SPACE,
        Box(-np.inf, 0.1, (2, 2)),
        Box(0, 9, (), int),
        Discrete(3, start=-1),
        MultiDiscrete([2, 3]),
        Box(0, 1, (2,), bool),
        Box(-3, 0.1, (1,), np.float16),
        MultiDiscrete([[2], [100]], np.int8, start=[[-1], [28]]),
        *([Discrete(3, dtype=np.int32)] if "dtype" in signature(Discrete).parameters else []),
    ],
)
def test_a_space_is_stored_exactly(space):
    found = rebuild_space(describe_space(space))
    assert (found, found.dtype) == (space, space.dtype)


def test_the_uncertainty_is_that_of_a_dense_process():
    rng = np.random.default_rng(0)
    loadings, points = (torch.tensor(rng.normal(size=shape)) for shape in ((5, 3), (30, 2)))
    kernel = FactoredKernel(RBF(), 5, 0.8, loadings=loadings)
    pairs = Pairs(points[:20], torch.arange(20) % 5)
    basis = Basis.at(kernel, pairs, torch.arange(20))
    features = basis.features(pairs)
    found = Uncertainty.of(basis, features.T @ features / 0.1).for_each_class(points[20:])

    between = (loadings @ loadings.T).numpy()
    near = np.exp(-(torch.cdist(points, points).numpy() ** 2) / 2)
    own = pairs.classes.numpy()
    inverse = np.linalg.inv(between[np.ix_(own, own)] * near[:20, :20] + 0.1 * np.eye(20))
    across = near[20:, None, :20] * between[:, own]
    assert_allclose(found**2, between.diagonal() - (across @ inverse * across).sum(2), atol=1e-6)


ROLES = {
    "step": "t",
    "state": "x",
    "reward": "gain",
    "action": ["dial", "switch"],
    "allowed_binds": "policy",
}


@pytest.mark.parametrize("key", ["switch=on", "Switch = True", "switch=1.0"])
def test_a_masks_key_is_read_like_a_cell(key):
    found = mf.read_table(table(), **ROLES, allowed={key: "may"})
    assert_array_equal(found.states.allowed[:2], [[1, 1], [1, 0]])


@pytest.mark.parametrize("key", [1, "swich=1", "switch=high", "dial=3"])
def test_a_mask_that_cannot_bind_is_refused(key):
    with pytest.raises(mf.InputError, match="allowed names"):
        mf.read_table(table(), **ROLES, allowed={key: "may"})


@pytest.mark.filterwarnings("ignore:Too few agents")
def test_a_mask_on_a_value_that_was_not_fitted_forbids_no_other():
    arrays = log(150)
    arrays["actions"][0, 1] = 2
    for name in ("states", "next_states"):
        arrays[name] = mf.Populations(arrays[name], allowed=[[1, 1, 0]] * 150)
    data = mf.Transitions(**arrays, allowed_binds="policy")
    model = mf.MFFQI(0, features=16).fit(data[1:])
    assert model.predict(crowd(np.array([0.8])), allowed=[[1, 1, 0]])[0, 1] == 1


def test_a_log_that_lacks_a_masked_value_can_be_joined():
    logs = [mf.read_table(table(), **ROLES, allowed={"switch=1": "may"})]
    with pytest.warns(UserWarning, match="only those can be chosen"):
        logs.append(mf.read_table(table().assign(switch=0), **ROLES, allowed={"switch=1": "may"}))
    assert_array_equal(mf.concat(logs).states.allowed, np.tile(logs[0].states.allowed, (2, 1)))
    batch = mf.embed(logs[0], features=8)
    joined = mf.concat([batch, second := mf.embed(logs[1], like=batch)])
    assert len(joined) == 600
    added = joined._summaries.allowed[-len(second._summaries.sizes) :]
    assert (added == [True, False]).all()


def test_a_lone_dial_of_a_short_log_is_evaluated():
    arrays = log(200)
    dial = arrays["actions"][:, 0]
    data = mf.Transitions(**arrays | {"actions": dial, "rewards": dial / 10})
    assert mf.evaluate(mf.Constant(5), data, gamma=0).value == pytest.approx(0.5, abs=0.03)


def test_rewards_that_change_in_place_do_so_once_and_only_there():
    data = mf.Transitions(**log(20))
    before, batch = data.rewards.copy(), mf.embed(data, features=8)
    batch.rewards -= 1
    assert_array_equal([batch.rewards, data.rewards], [before - 1, before])
