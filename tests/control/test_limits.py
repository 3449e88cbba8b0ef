"""Budgets as people state them, against a linear program."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import mf_scale as mf

RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "need": RNG.random(3000),
        "miles": RNG.uniform(1, 9, 3000),
        "adult": RNG.choice(["Yes", "No"], 3000),
    }
)
GAINS = pd.DataFrame({"call": 0.3 * PEOPLE.need, "none": 0.0, "visit": 2 * PEOPLE.need})
GIVEN = RNG.choice(GAINS.columns, 3000)
TABLE = PEOPLE.assign(
    help=GIVEN, gain=(GAINS * pd.get_dummies(GIVEN)).sum(axis=1) + 0.02 * RNG.normal(size=3000)
)
COSTS, TODAY = {"call": 1, "visit": "miles"}, PEOPLE[:200].set_axis(range(500, 700))


def fit(table=TABLE, **options):
    return mf.MeanFieldControl(**options).fit(
        mf.read_table(table, state=[*PEOPLE], action="help", reward="gain")
    )


@pytest.fixture(scope="module")
def model():
    return fit(costs=COSTS, total=150, eligible={"visit": "adult"})


@pytest.mark.parametrize("limit", [{}, {"total": 20}, {"budget": 2}])
def test_it_gains_what_the_limits_allow(model, limit):
    total = limit.get("total", 200 * limit.get("budget", 0.75))
    costs, gains = (
        np.column_stack([np.ones(200), np.zeros(200), TODAY.miles]),
        GAINS[:200].to_numpy(),
    )
    most = np.column_stack([np.ones((200, 2)), TODAY.adult == "Yes"]).ravel()
    one_each = np.kron(np.eye(200), np.ones(3)), np.ones(200)
    best = -linprog(
        -gains.ravel(), [costs.ravel()], [total], *one_each, bounds=np.c_[0 * most, most]
    ).fun
    chances = model.predict_proba(TODAY, **limit).to_numpy()
    assert (chances * gains).sum() == pytest.approx(best, rel=0.01)
    assert (chances * costs).sum() <= total * (1 + 1e-6)
    assert not chances.ravel()[most == 0].any()
    for seed in range(5):
        drawn = model.predict(TODAY, seed=seed, **limit)
        assert total - 9 <= (drawn == "call").sum() + TODAY.miles[drawn == "visit"].sum() <= total


def test_the_list_is_served_from_the_top(model):
    listed = model.rank(TODAY, total=60)
    assert listed.chance.round().is_monotonic_decreasing
    assert (listed.chance * listed.cost).sum() == pytest.approx(60, abs=9)
    assert_allclose(listed.cost, TODAY.miles[listed.index].where(listed.action == "visit", 1), 1e-6)
    assert_allclose(
        listed.effect, [GAINS.at[k - 500, each] for k, each in listed.action.items()], atol=0.02
    )


def test_those_who_free_some_budget_are_listed_with_the_served():
    table = TABLE.assign(miles=TABLE.miles - 2, gain=TABLE.gain - 0.5 * (GIVEN == "visit"))
    listed = fit(table.query("help != 'call'"), costs={"visit": "miles"}, total=20).rank(table)
    assert ((listed.effect < 0) & (listed.chance > 0.99)).any()
    assert listed.chance.round().is_monotonic_decreasing


def test_one_column_can_say_who_may_get_anything():
    chances = fit(costs=COSTS, eligible="adult").predict_proba(TODAY)
    assert (chances.none[TODAY.adult == "No"] == 1).all()
    assert chances.visit[TODAY.adult == "Yes"].mean() > 0.95


def test_the_limits_are_saved(model, tmp_path):
    model.save(tmp_path / "policy.mf")
    loaded = mf.load(tmp_path / "policy.mf")
    assert (loaded.costs, loaded.eligible) == (COSTS, {"visit": "adult"})
    pd.testing.assert_frame_equal(loaded.rank(TODAY), model.rank(TODAY))


def test_a_count_given_as_a_budget_is_noticed():
    with pytest.warns(mf.DataWarning, match="limits nothing.*total=30"):
        fit(costs={"call": 1, "visit": 1}, budget=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"costs": {"visit": "km"}, "total": 5}, "costs names 'km'.*add it to the state"),
        ({"costs": COSTS, "total": 5, "budget": 0.1}, "in place of budget"),
        ({"costs": COSTS, "total": -1}, "cheapest action costs 0"),
        ({"eligible": "adult"}, "does not say what for"),
        ({"eligible": {"visit": "miles"}}, "true and false"),
        ({"eligible": dict.fromkeys(GAINS, "adult")}, "every action"),
        ({"leaving": None}, "leaving is None"),
        (
            {"table": TABLE.assign(miles=TABLE.miles.shift()), "costs": COSTS, "total": 5},
            "'miles' is missing",
        ),
    ],
)
def test_bad_limits_are_refused(options, message):
    with pytest.raises(mf.InputError, match=message):
        fit(**options)
