"""Classifying populations, and learning from a long table of them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.utils.class_weight import compute_sample_weight

import mf_scale as mf
from tests import samples

QUICK = {"features": 16, "view": "moments"}


def shifted(count, classes, seed, agents=4):
    """Sets whose first column has its class as its mean, and each class's true probability."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    sets = rng.normal(size=(count, agents, 2))
    sets[:, :, 0] += labels[:, None]
    logs = stats.norm.logpdf(sets[:, :, :1], np.arange(classes)).sum(1)
    return sets, labels, special.softmax(logs, axis=1)


SETS, LABELS, _ = shifted(40, 2, 0)
NAMES = np.random.default_rng(0).permutation(40) + 100
TABLE = pd.DataFrame(SETS.reshape(-1, 2), columns=["a", "b"]).assign(
    bag=NAMES.repeat(4), kind=np.array(["no", "yes"])[LABELS].repeat(4)
)
IN_ORDER = SETS[NAMES.argsort()], np.array(["no", "yes"])[LABELS[NAMES.argsort()]]


@pytest.mark.parametrize(("classes", "options"), [(2, {}), (3, {"centers": 60})])
def test_probabilities_are_near_the_true_ones(classes, options):
    (sets, labels, _), (new, _, truth) = shifted(400, classes, 0), shifted(500, classes, 1)
    model = mf.DistributionClassifier(features=32, **options).fit(sets, labels)
    found = model.predict_proba(new)
    assert np.abs(found - truth).mean() < 0.06
    assert_array_equal(model.predict(new), found.argmax(1))


def test_labels_without_a_signal_get_their_shares():
    labels = np.random.default_rng(5).random(120) < 0.3
    model = mf.DistributionClassifier(**QUICK).fit(shifted(120, 1, 0)[0], labels)
    assert_allclose(model.predict_proba(SETS)[:, 1], labels.mean(), atol=0.15)


def test_weights_that_balance_a_rare_class_keep_the_ranking():
    rng = np.random.default_rng(0)
    labels = np.r_[rng.random(250) < 0.1, rng.random(500) < 0.5]
    sets = rng.normal(size=(750, 30, 2)) + labels[:, None, None] * [0.35, 0]
    weights = compute_sample_weight("balanced", labels[:250])
    best = roc_auc_score(labels[250:], sets[250:, :, 0].mean(1))
    model = mf.DistributionClassifier(**QUICK).fit(sets[:250], labels[:250], sample_weight=weights)
    assert roc_auc_score(labels[250:], model.predict_proba(sets[250:])[:, 1]) > best - 0.04
    rows = np.column_stack([sets.mean(1), sets.std(1)])
    model = mf.KernelRidge().fit(rows[:250], labels[:250], weights)
    assert roc_auc_score(labels[250:], model.predict(rows[250:])) > best - 0.04


@pytest.mark.parametrize(
    ("given", "factor"), [({1: 3}, 3), ("balanced", (LABELS == 0).sum() / LABELS.sum())]
)
def test_class_weights_multiply_the_odds(given, factor, tmp_path):
    plain = mf.DistributionClassifier(**QUICK).fit(SETS, LABELS).predict_proba(SETS)
    mf.DistributionClassifier(class_weight=given, **QUICK).fit(SETS, LABELS).save(tmp_path / "m")
    found = (model := mf.load(tmp_path / "m")).predict_proba(SETS)
    assert_allclose(found[:, 1] / found[:, 0], factor * plain[:, 1] / plain[:, 0])
    assert model.class_weight == given
    with pytest.raises(mf.InputError, match=r"keys are among \[0, 1\]"):
        mf.DistributionClassifier(class_weight={"1": 3}).fit(SETS, LABELS)


def test_weights_in_the_place_of_the_checkpoint_are_refused():
    with pytest.raises(mf.InputError, match=r"checkpoint.*sample_weight="):
        mf.DistributionRidge().fit(SETS, LABELS, np.ones(40))
    with pytest.raises(mf.InputError, match=r"checkpoint.*sample_weight="):
        mf.DistributionClassifier(by="bag").fit(TABLE.assign(w=1.0), "kind", "w")


def test_a_total_is_learned_and_a_mean_ignores_the_size(tmp_path):
    sets = samples.ragged(200)
    totals, means = (np.array([f(each[:, 0]) for each in sets]) for f in (np.sum, np.mean))
    model = mf.DistributionRidge(**QUICK).fit(sets[:100], totals[:100])
    model.save(tmp_path / "m")
    for each in (
        mf.load(tmp_path / "m"),
        clone(model).set_params(**model.settings_).fit(sets[:100], totals[:100]),
    ):
        assert each.score(sets[100:], totals[100:]) > 0.95
    model.fit(sets[:100], means[:100])
    assert_allclose(model.predict([sets[0].repeat(50, 0)]), model.predict(sets[:1]), atol=1e-3)


def test_small_wide_sets_get_the_exact_kernel(tmp_path):
    """The classes have the same means and spreads, and differ in which points they lie around."""
    rng = np.random.default_rng(0)
    labels, places = np.arange(100) % 2, rng.choice([-1, 1], (2, 40))
    sets = places[labels, None] * np.resize([1, -1], (4, 1)) + rng.normal(0, 1.5, (100, 4, 40))
    model = mf.DistributionClassifier().fit(sets[:50], labels[:50])
    assert (model.settings_["features"], model.settings_["view"]) == ("exact", "raw")
    assert model.score(sets[50:], labels[50:]) > 0.9
    model.save(tmp_path / "model.mf")
    again = mf.DistributionClassifier(**model.settings_).fit(sets[:50], labels[:50])
    for each in (again, mf.load(tmp_path / "model.mf")):
        assert_allclose(each.predict_proba(sets[50:]), model.predict_proba(sets[50:]), atol=1e-4)


def test_one_telling_column_among_many_is_still_found():
    rng = np.random.default_rng(0)
    spreads, sets = rng.uniform(0.5, 2, 90), rng.normal(size=(90, 30, 18))
    sets[:, :, 3] *= spreads[:, None]
    assert mf.DistributionRidge().fit(sets[:60], spreads[:60]).score(sets[60:], spreads[60:]) > 0.7


def test_several_weighted_targets_with_error_bars(tmp_path):
    sets, noise = shifted(900, 3, 0)[0], np.random.default_rng(1).normal(size=(900, 2))
    y = np.column_stack([sets[:, :, 0].mean(1), 100 * sets[:, :, 1].mean(1)]) + noise * [0.2, 30]
    spoiled = np.where(np.arange(300)[:, None] < 100, 1e6, y[:300])
    model = mf.DistributionRidge(**QUICK).fit(
        sets[:300], spoiled, sample_weight=np.arange(300) >= 100
    )
    mean, std = model.predict(sets[300:], return_std=True)
    assert_allclose(np.median(std, axis=0), [0.2, 30], rtol=0.2)
    assert_allclose((np.abs(mean - y[300:]) < 1.96 * std).mean(0), 0.95, atol=0.03)
    model.save(tmp_path / "model.mf")
    assert_allclose(
        mf.load(tmp_path / "model.mf").predict(sets[300:], return_std=True), (mean, std)
    )


@pytest.mark.parametrize("form", ["name", "rows", "array", "series", "dict", "file"])
def test_a_long_table_gives_the_result_of_its_sets(form, tmp_path):
    keyed, bare = TABLE.groupby("bag", sort=False).kind.first(), TABLE.drop(columns="kind")
    TABLE.sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv", index=False, sep=";")
    table, y = {
        "name": (TABLE, "kind"),
        "rows": (TABLE, TABLE.kind),
        "array": (bare, TABLE.kind.to_numpy()),
        "series": (bare, keyed),
        "dict": (bare, keyed.to_dict()),
        "file": (tmp_path / "t.csv", "Kind"),
    }[form]
    model, plain = mf.DistributionClassifier(by="bag", **QUICK), mf.DistributionClassifier(**QUICK)
    found = model.fit(table, y).predict_proba(table)
    assert_allclose(found, plain.fit(*IN_ORDER).predict_proba(IN_ORDER[0]), atol=1e-5)
    assert (list(found.index), list(found.columns)) == (sorted(NAMES), ["no", "yes"])
    assert model.score(table, y) == plain.score(*IN_ORDER)


def test_a_long_table_may_have_dates_categories_and_weights(tmp_path):
    table = TABLE.assign(bag=pd.to_datetime(TABLE.bag, unit="D"), w=1 + TABLE.bag % 2)
    table = table.assign(u=table.groupby("bag").a.transform("mean"), v=10.0 * (table.kind == "yes"))
    mf.DistributionRidge(by="bag", **QUICK).fit(table, ["u", "v"], sample_weight="w").save(
        tmp_path / "m.mf"
    )
    found = mf.load(tmp_path / "m.mf").predict(table.drop(columns=["u", "v", "w"]))
    assert_allclose(found.loc[table.bag], table[["u", "v"]], atol=0.3)


@pytest.mark.parametrize("form", ["falling keys", "dates", "index", "namesake", "single rows"])
def test_targets_stay_with_their_sets(form):
    table = TABLE.drop(columns="kind").assign(bag=TABLE.bag - 100)
    if form == "dates":
        table["bag"] = pd.to_datetime(table.bag, unit="D").dt.date
    if form == "single rows":
        table = table[::4].reset_index(drop=True).sample(frac=1, random_state=0)
    means = table.groupby("bag").a.mean()
    y = {
        "falling keys": dict(means[::-1]),
        "index": means[table.bag].to_numpy(),
        "single rows": table.a.rename(None),
    }.get(form, means.rename(None) if form == "dates" else means)
    table = table.set_index("bag") if form == "index" else table
    model = mf.DistributionRidge(by="bag", **QUICK).fit(table, y)
    assert_allclose(model.predict(table).loc[means.index], means, atol=0.3)
    with pytest.raises(mf.InputError, match="has no column 'bag'"):
        model.predict(table[["a", "b"]].reset_index(drop=True))


def test_a_long_table_is_cross_validated_by_its_sets():
    model, folds = mf.DistributionClassifier(by="bag", **QUICK), GroupKFold(2)
    table = TABLE.assign(a=TABLE.a + 3 * (TABLE.kind == "yes"))
    assert cross_val_score(model, table, table.kind, groups=table.bag, cv=folds).min() > 0.9


@pytest.mark.parametrize(
    ("by", "y", "message"),
    [
        ("bags", "kind", "did you mean 'bag'"),
        ("bag", "a", "a set has one target"),
        ("bag", TABLE.a > 0, "differs within the set"),
        ("bag", LABELS, "does not say which set"),
        ("bag", {100: "no"}, "no value for the set 101"),
        ("bag", np.ones(160), "1 distinct values"),
        (None, "kind", "by="),
    ],
)
def test_bad_input_is_explained(by, y, message):
    with pytest.raises(mf.InputError, match=message):
        mf.DistributionClassifier(by=by).fit(TABLE, y)
