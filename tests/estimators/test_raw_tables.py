"""Regression on tables as they come, error bars that follow the noise, and the exported graphs."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf

FIXED = {"kernel": {"name": "rbf", "lengthscale": 2}, "ridge": 1e-3}


def sales(count, seed):
    """They rise with the size, depend on the shop, and are high at weekends."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "size": rng.normal(size=count),
            "shop": rng.choice(["north", "south", "east"], count),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(90, size=count), "D"),
        }
    )
    clean = table["size"] + 2 * (table.shop == "south") + 3 * (table.day.dt.day_of_week > 4)
    is_unknown = rng.random(count) < 0.1
    table.loc[is_unknown, "size"] = np.nan
    clean = clean.where(~is_unknown, 10)
    return table, clean + 0.1 * rng.normal(size=count)


TABLE, SOLD = sales(250, 0)
NEW, TRUTH = sales(60, 1)


@pytest.fixture(scope="module")
def model():
    return mf.KernelRidge().fit(TABLE, SOLD)


def test_it_learns_from_categories_weekdays_and_gaps(model, tmp_path):
    later = NEW.assign(day=NEW.day + pd.Timedelta(weeks=4))[["day", "shop", "size"]]
    assert np.median(np.abs(model.predict(later) - TRUTH)) < 0.2
    assert (model.n_features_in_, list(model.feature_names_in_)) == (3, ["size", "shop", "day"])
    model.save(tmp_path / "model.mf")
    found = mf.load(tmp_path / "model.mf").predict(NEW, return_std=True)
    assert_allclose(found, model.predict(NEW, return_std=True))


@pytest.mark.parametrize(
    "respell",
    [
        lambda table: table.assign(day=table.day.dt.strftime("%Y-%m-%d")),
        lambda table: table.assign(day=table.day.dt.strftime("%m/%d/%Y")),
        lambda table: table.assign(day=table.day.dt.strftime("%d.%m.%Y")),
        lambda table: table.assign(day=table.day.dt.strftime("%d %B %Y")),
        lambda table: table.assign(day=table.day.dt.date, shop=table.shop.astype("category")),
        lambda table: table.assign(size=table["size"].map(repr).replace("nan", "")),
        lambda table: pa.Table.from_pandas(table, preserve_index=False),
    ],
)
def test_other_spellings_give_the_same_fit(model, respell):
    other = mf.KernelRidge(**model.settings_).fit(respell(TABLE), SOLD)
    alone = NEW[:1].assign(day=pd.Timestamp("2024-02-03"))  # A Saturday, whichever comes first.
    for new in (NEW, alone):
        assert_allclose(other.predict(respell(new)), model.predict(new), atol=1e-6)


def test_it_equals_a_fit_on_columns_that_were_encoded_by_hand():
    def encoded(table):
        flags = pd.get_dummies(table.shop, dtype=float)
        return np.c_[
            table["size"].fillna(TABLE["size"].quantile(interpolation="lower")),
            table["size"].isna(),
            flags,
        ]

    expected = mf.KernelRidge(**FIXED).fit(encoded(TABLE), SOLD).predict(encoded(NEW))
    gaps = (np.delete(np.c_[k["size"], encoded(k)], [1, 2], axis=1) for k in (TABLE, NEW))
    for old, new in (TABLE[["size", "shop"]], NEW), gaps:
        assert_allclose(mf.KernelRidge(**FIXED).fit(old, SOLD).predict(new), expected, atol=1e-9)


def test_what_the_fit_never_saw_is_named(model):
    with pytest.warns(mf.DataWarning, match="'shop' has categories that the fit never saw: 'west'"):
        model.predict(NEW.assign(shop="west"))
    plain = mf.KernelRidge(**FIXED).fit([[1.0], [2.0], [7.0]], [0, 1, 3])
    with pytest.warns(mf.DataWarning, match="count as 2, a typical value"):
        assert plain.predict([[np.nan]]) == plain.predict([[2]])


def test_rare_categories_are_left_out_without_alarms():
    named = TABLE[["shop"]].assign(receipt=[f"no-{k}x" for k in range(250)])
    model = mf.KernelRidge(**FIXED).fit(named, SOLD)
    expected = mf.KernelRidge(**FIXED).fit(TABLE[["shop"]], SOLD).predict(NEW)
    assert_allclose(model.predict(NEW.assign(receipt="another")), expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            TABLE.assign(size=[*map(str, range(249)), "many"]),
            "'many' is not a number.*dtype 'category'",
        ),
        (TABLE.assign(day=["03/04/2024", "05/06/2024"] * 125), "is ambiguous"),
        (pd.DataFrame({"name": [f"no-{k}x" for k in range(250)]}), "no value of X occurs twice"),
    ],
)
def test_a_doubtful_table_is_refused(table, message):
    with pytest.raises(mf.InputError, match=message):
        mf.KernelRidge().fit(table, SOLD)


@pytest.mark.parametrize("options", [{}, {"centers": 100}])
@pytest.mark.parametrize("cause", ["level", "idle column", "none"])
def test_error_bars_follow_the_noise(options, cause):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (6000, 2))
    noise = 0.1 * np.exp(
        {"level": 1.5 * x[:, 0], "idle column": 2 * x[:, 1] ** 2, "none": 0 * x[:, 0]}[cause]
    )
    y, kernel = 3 * x[:, 0] + noise * rng.normal(size=6000), {"name": "rbf", "lengthscale": [2, 50]}
    model = mf.KernelRidge(kernel, 1e-5, calibrate=True, **options).fit(x[:1000], y[:1000])
    deviations = model.predict(x[1000:], return_std=True)[1]
    assert_allclose(np.quantile(deviations / noise[1000:], [0.1, 0.9]), 1, atol=0.2)


def test_narrow_and_wide_error_bars_hold_though_their_errors_differ_in_shape():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (14000, 1))
    peaked, flat = 0.1 * rng.laplace(size=14000) ** 3 / 27, rng.uniform(-1, 1, 14000)
    y = np.where(x[:, 0] > 0, flat, peaked)
    model = mf.KernelRidge({"name": "rbf", "lengthscale": 1}, 1e-3, calibrate=True, centers=20)
    mean, std = model.fit(x[:4000], y[:4000]).predict(x[4000:], return_std=True)
    is_held = (np.abs(mean - y[4000:]) < 1.96 * std)[std.argsort()]
    assert_allclose(is_held.reshape(5, -1).mean(1), 0.945, atol=0.035)


def test_a_far_row_gets_a_wide_bar_though_most_errors_are_tiny():
    x = np.random.default_rng(0).normal(size=(1300, 3))
    model = mf.KernelRidge({"name": "matern32", "lengthscale": [0.3, 50, 50]}).fit(x, x[:, 0] > 0)
    assert model.predict([[50, 0, 0]], return_std=True)[1] > 0.49  # It errs by a half.


@pytest.mark.parametrize("options", [{}, {"centers": 20}])
@pytest.mark.parametrize("levels", [2, 4, 8, 25])
def test_error_bars_hold_when_rows_repeat(levels, options):
    rng = np.random.default_rng(0)
    x = rng.integers(levels, size=(1300, 1)) + 1e-6 * rng.normal(size=(1300, 1))
    y = x[:, 0] + rng.normal(size=1300)
    model = mf.KernelRidge(**FIXED, calibrate=True, **options).fit(x[:300], y[:300])
    mean, std = model.predict(x[300:], return_std=True)
    assert np.mean(np.abs(mean - y[300:]) < 1.96 * std) > 0.9


@pytest.mark.parametrize(
    "labels",
    [
        ["P1", "P2"],
        ["08:00-12:00", "09:00-11:00"],
        pd.Categorical(["1.2.10", "1.3.10"]),
    ],
)
def test_codes_that_resemble_times_are_categories(labels):
    table, y = pd.DataFrame({"code": labels}).iloc[[0, 1] * 20], [0, 1] * 20
    expected = mf.KernelRidge(**FIXED).fit(np.eye(2)[y], y).predict(np.eye(2)[y])
    assert_allclose(mf.KernelRidge(**FIXED).fit(table, y).predict(table), expected)


@pytest.mark.parametrize("labels", [["2019-20", "2020-21"], ["10.0.19", "10.0.20"]])
def test_what_only_looks_like_dates_is_fitted_with_a_warning(labels):
    with pytest.warns(mf.DataWarning, match="read as categories.*dtype 'category'"):
        model = mf.KernelRidge(**FIXED).fit(table := pd.DataFrame({"a": labels * 20}), [0, 1] * 20)
    assert_allclose(model.predict(table[:2]), [0, 1], atol=0.01)


def test_times_must_keep_their_zone():
    zoned = TABLE.assign(day=TABLE.day.dt.tz_localize("UTC"))
    with pytest.raises(mf.InputError, match="'day' had a time zone"):
        mf.KernelRidge(**FIXED).fit(zoned, SOLD).predict(TABLE)


def test_numbers_may_come_as_text_or_under_nested_names():
    numbers = pd.DataFrame({"a": [1, 2, np.nan] * 9, "b": range(27)})
    nested = numbers.set_axis(pd.MultiIndex.from_tuples([("a", "mean"), ("a", "max")]), axis=1)
    fits = [
        mf.KernelRidge(**FIXED).fit(each, numbers.b).predict(each)
        for each in (numbers, nested, numbers.assign(a=["1", "2", "NA"] * 9))
    ]
    assert_allclose(fits[1:], [fits[0]] * 2)


def graph_of(model, folder):
    model.export(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    known = session.get_modelmeta().custom_metadata_map
    return session, {name: json.loads(each) for name, each in known.items()}


def test_the_graph_of_a_table_gives_the_means_and_error_bars(model, tmp_path):
    session, known = graph_of(model, tmp_path)
    assert (known["columns"], known["dates"]) == (["size", "shop", "day"], ["day"])
    new = NEW.assign(size=[1e9, *NEW["size"][1:]])
    seconds = (new.day - pd.Timestamp(0)).dt.total_seconds()
    rows = np.c_[new["size"], new.shop.map(known["categories"]["shop"].index), seconds]
    assert_allclose(
        session.run(None, {"rows": rows}), model.predict(new, return_std=True), atol=1e-4
    )
    rows[1, 0] = np.inf
    assert np.isnan(session.run(None, {"rows": rows[1:2]})).all()


@pytest.mark.parametrize("has_labels", [False, True])
def test_the_graph_of_sets_takes_any_number_of_members(has_labels, tmp_path):
    rng = np.random.default_rng(0)
    spreads, sizes = rng.uniform(1, 3, 120), rng.integers(20, 60, 120)
    sets = [
        spread * rng.normal(size=(size, 2)) for spread, size in zip(spreads, sizes, strict=True)
    ]
    kind, y = (
        (mf.DistributionClassifier, spreads > 2) if has_labels else (mf.DistributionRidge, spreads)
    )
    model = kind(features=32, use_size=True).fit(sets, y)
    session, _ = graph_of(model, tmp_path)
    for members in sets[0], sets[1][:5]:
        expected = (
            model.predict_proba([members])
            if has_labels
            else model.predict([members], return_std=True)
        )
        assert_allclose(session.run(None, {"agents": members}), expected, atol=1e-4)
    assert np.isnan(session.run(None, {"agents": np.nan * members})).all()
