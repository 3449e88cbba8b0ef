"""A few glitched values leave a fit unharmed, or are refused by name. Real tails are fitted."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import linear_model

import mf_scale as mf
from mf_scale.control.features import AgentFeatures
from mf_scale.data import outliers
from mf_scale.data.outliers import far_rewards, refuse_far_values, refuse_far_weights
from tests import alarms, samples
from tests.control import roads

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * RNG.normal(size=300)
LOG = samples.log()
TAILS = {
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "pareto": lambda rng, n: rng.pareto(1.1, n),
    "student": lambda rng, n: rng.standard_t(2, n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "claims": lambda rng, n: (rng.random(n) < 0.1) * rng.lognormal(7, 1.5, n),
}


def glitched(array, place, value):
    array = array.astype(float)
    array[place] = value
    return array


@pytest.mark.parametrize("tail", TAILS)
def test_a_heavy_tail_passes_but_not_a_code_in_it(tail):
    rng = np.random.default_rng(1)
    for count in (30, 200, 2000) * 30:
        values = TAILS[tail](rng, count)
        refuse_far_values(values[:, None], "value", str)
        assert not ((far := far_rewards(values)) and far.is_clear)
    far = far_rewards(glitched(values, slice(5, 400), -999_999))
    assert (far.worst, far.number, far.is_clear) == (5, 395, True)


def test_glitches_are_found_in_any_block_and_units(monkeypatch, tmp_path):
    monkeypatch.setattr(outliers, "_BLOCK", 1)
    rng = np.random.default_rng(2)
    for count in (1, 2, 5) * 5:
        rows, unit = rng.choice(10_000, count, replace=False), 10.0 ** rng.integers(-9, 9)
        values = glitched(rng.normal(size=10_000), rows, rng.uniform(2e3, 9e3, count))
        np.save(tmp_path / "r.npy", unit * (values + 1e3))
        far = far_rewards(np.load(tmp_path / "r.npy", mmap_mode="r"))
        assert far.is_clear
        assert far.worst in rows


def test_recurring_disasters_are_not_refused():
    rng = np.random.default_rng(3)
    assert not far_rewards(rng.normal(size=2000) - 500 * (rng.random(2000) < 0.005)).is_clear


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "tiers", [(99, 199, 299, 999), (0, 9.99, 99.9, 999), (999, 1499, 1599), (250, 500, 500, 999)]
)
def test_a_price_of_999_is_no_code(tiers, dtype):
    prices = np.tile(np.array(tiers, dtype), 50)
    refuse_far_values(prices[:, None], "price", str)
    assert far_rewards(prices) is None
    assert far_rewards(glitched(prices, 7, -9999)).is_clear
    assert far_rewards(glitched(prices, 7, 999_999)).is_clear


def test_a_code_is_known_in_float32():
    far = far_rewards(glitched(50 * Y, 7, -999.9).astype(np.float32))
    assert (far.worst, far.is_clear) == (7, True)


def test_a_prize_that_a_few_endings_share_is_not_refused():
    costs, ends = -0.01 * np.random.default_rng(4).random(1000), np.arange(1000) % 20 == 19
    assert not far_rewards(glitched(costs, [19, 39], 100), ends).is_clear
    assert far_rewards(glitched(costs, [18, 39], 100), ends).is_clear


def test_a_thinly_sampled_stratum_is_not_refused():
    weights = glitched(np.random.default_rng(5).uniform(1, 3, 400), slice(20), 1000)
    refuse_far_weights(weights, str)
    with pytest.raises(mf.InputError, match="has the weight"):
        refuse_far_weights(glitched(weights, slice(20), 1e9), str)


@pytest.mark.parametrize("value", [999_999_999, -9999, 1e300])
def test_far_cells_leave_a_regression_unharmed(value):
    x = glitched(X[:120], ([7, 8, 9], 0), value)
    assert mf.KernelRidge().fit(x, Y[:120]).score(X[120:], Y[120:]) > 0.95


@pytest.mark.parametrize("features", [16, "exact"])
def test_far_agents_leave_an_embedding_unharmed(features):
    sets = samples.gaussians(12, 5)
    found, expected = (
        mf.MeanEmbedding(features).fit(each).transform(sets[3:])
        for each in (glitched(sets, ([0, 1, 2], 0, 0), 999_999_999), sets)
    )
    assert_allclose(found @ found.T, expected @ expected.T, atol=0.1)


def test_far_agents_set_no_scale_for_control():
    log = roads.arrays(20, 50)
    log["states"] = glitched(log["states"], (3, 4, 0), 999_999_999)
    features = AgentFeatures.fit(mf.AgentTransitions(**log).read(slice(0, 1000)), 2, 0.5, 0.02)
    assert_allclose(features.scales, 0.5 / 1.349, rtol=0.1)  # From the quartiles of a uniform.


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (mf.KernelRidge(), {"y": glitched(Y, 7, 9999)}, "row 7 has the target 9999,"),
        (mf.KernelRidge(), {"y": glitched(X, (7, 1), 500)}, "row 7, in column 1 of y,"),
        (mf.KernelRidge(), {"sample_weight": glitched(Y**0, 7, 1e9)}, "row 7 has the weight"),
        (mf.KernelRidge("linear"), {"X": glitched(X, (7, 1), 1e9)}, r"X\[7, 1\]"),
        (mf.DistributionRidge(), {"y": glitched(Y, 7, -5000)}, "population 7 has the target"),
        (
            mf.DistributionRidge(inner="relu", features=8),
            {"X": glitched(X, 7, 1e9)},
            "population 7",
        ),
        (
            mf.DistributionClassifier(),
            {"y": Y > 0, "sample_weight": glitched(Y**0, 7, 1e9)},
            "population 7 has the weight",
        ),
    ],
)
def test_a_regression_names_the_row_and_the_option(model, changes, message):
    given = {"X": X, "y": Y} | changes
    x = given.pop("X")
    with pytest.raises(mf.InputError, match=rf"{message}.*outliers='keep'"):
        model.fit(x if isinstance(model, mf.KernelRidge) else x[:, None], **given)


def test_a_long_table_names_the_set():
    table = pd.DataFrame({"bag": np.arange(300) + 1000, "x": X[:, 0], "y": glitched(Y, 7, 9999)})
    with pytest.raises(mf.InputError, match=r"bag '?1007'? has the target 9999"):
        mf.DistributionRidge(by="bag").fit(table, "y")


def test_values_that_are_kept_count_in_full():
    y = glitched(Y, 7, 9999)
    found = mf.KernelRidge("linear", 1e-3, outliers="keep").fit(X, y).predict(X)
    assert_allclose(found, linear_model.Ridge(0.3).fit(X, y).predict(X))


@alarms.unsteady_refits
def test_every_form_of_a_log_is_screened_unless_the_model_keeps_its_outliers():
    log = LOG | {"rewards": glitched(LOG["rewards"], 7, -9999)}
    data = mf.Transitions(**log)
    model = mf.MFFQI(0, outliers="keep", **samples.FIXED).fit(data)
    assert model.predict(log["states"][7:8]) != log["actions"][7]
    for call in (
        lambda: mf.MFFQI().fit(mf.Transitions.from_chunks(lambda: [log])),
        lambda: mf.MFFQI().fit(mf.embed(data, features=2)),
        lambda: mf.evaluate(mf.LOGGED, data, gamma=0),
        lambda: mf.assess(model, data, outliers="refuse"),
    ):
        with pytest.raises(mf.InputError, match="transition 7 has the reward -9999,"):
            call()
    assert mf.evaluate(mf.LOGGED, data, baseline=model).value < 0


def test_a_glitched_dial_is_refused():
    dials = glitched(X[:90], (7, 1), 9999)
    with pytest.raises(mf.InputError, match="transition 7 has the action 9999,"):
        mf.MFFQI().fit(mf.Transitions(**LOG | {"actions": dials}))


def test_control_names_the_agent_or_the_step():
    log, table = roads.arrays(30, 20), roads.table(30, 20)
    table.loc[64, "gain"] = -9999
    for data, where in (
        (
            log | {"rewards": torch.tensor(glitched(log["rewards"], (3, 4), -9999))},
            "step 3, agent 4,",
        ),
        (log | {"rewards": glitched(log["rewards"].mean(1), 3, -9999)}, "step 3"),
        (None, "day '?3'?, agent '504'"),
    ):
        data = mf.AgentTransitions(**data) if data else mf.read_table(table, **roads.ROLES)
        with pytest.raises(mf.InputError, match=f"{where} has the reward -9999,"):
            roads.fit(data)
