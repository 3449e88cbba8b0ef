"""Wide populations, in which only a few columns matter."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import mf_scale as mf

WIDTH, PAIR = 20, [3, 17]


def correlated(count, agents=100, seed=0):
    """The correlation of the pair is the signal. Every column's mean varies too."""
    rng = np.random.default_rng(seed)
    sets, strength = rng.normal(size=(count, agents, WIDTH)), rng.uniform(-0.9, 0.9, (count, 1))
    sets[..., 17] = strength * sets[..., 3] + np.sqrt(1 - strength**2) * sets[..., 17]
    means = 0.5 * rng.normal(size=(count, 1, WIDTH)) * ~np.isin(range(WIDTH), PAIR)
    return sets + means, strength[:, 0]


def columns_for(sets, y):
    model = mf.DistributionRidge(features=32, view="moments").fit(sets, y)
    return model.settings_["inner"].get("columns")


@pytest.mark.parametrize("options", [{}, {"features": 512}], ids=["exact", "random features"])
def test_it_does_as_well_as_when_given_the_columns(options, tmp_path):
    (sets, y), (new, truth) = correlated(100, 60), correlated(100, 60, seed=1)
    model = mf.DistributionRidge(**options).fit(sets, y)
    told = mf.DistributionRidge().fit(sets[..., PAIR], y).score(new[..., PAIR], truth)
    assert model.score(new, truth) > told - 0.03 > 0.85

    model.save(tmp_path / "model.mf")
    expected = pytest.approx(model.predict(new), abs=1e-4)
    assert mf.load(tmp_path / "model.mf").predict(new) == expected
    assert mf.DistributionRidge(**model.settings_).fit(sets, y).predict(new) == expected


def test_the_summary_names_a_tables_columns():
    sets, y = correlated(80)
    table = pd.DataFrame(sets.reshape(-1, WIDTH)).add_prefix("gene ")
    table = table.assign(sample=np.arange(80).repeat(100), is_ill=np.repeat(y > 0, 100))
    model = mf.DistributionClassifier(by="sample", features=64).fit(table, "is_ill")
    assert model.summary()["why"]["inner"] == "100% of it sees only gene 3, gene 17"


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(unit):
    sets, y = correlated(80)
    assert columns_for(sets * np.geomspace(1e-6, 1e6, WIDTH), unit * (y + 1000)) == PAIR


def test_a_product_is_found_though_neither_factor_shows_alone():
    sets, y = correlated(500)
    means = sets.mean(1)
    assert columns_for(sets, y + 3 * means[:, 0] * means[:, 1]) == [0, 1, *PAIR]


@pytest.mark.parametrize("target", ["noise", "constant", "also every mean"])
def test_every_column_is_kept_unless_a_few_explain_the_target(target):
    sets, y = correlated(200)
    noise = np.random.default_rng(2).normal(size=200)
    targets = {"noise": noise, "constant": 0 * y, "also every mean": 4 * y + sets.mean(1).sum(1)}
    assert columns_for(sets, targets[target]) is None


def test_a_policy_follows_a_correlation_and_still_flags_other_columns():
    (sets, level), (new, truth) = correlated(401), correlated(200, seed=1)
    actions = np.random.default_rng(3).integers(2, size=400)
    log = mf.Transitions(sets[:-1], actions, actions * level[:-1], sets[1:])
    model = mf.MFFQI(0.5, backup="log").fit(log)
    assert (model.predict(new) == (truth > 0)).mean() > 0.85
    assert model.settings_["inner"]["columns"] == PAIR
    again = mf.MFFQI(0.5, backup="log", inner="multiscale").fit(mf.embed(log))
    assert again.q_values(new) == pytest.approx(model.q_values(new), abs=1e-4)
    assert model.decide(new).flagged.mean() < 0.1
    new[..., 0] += 10
    assert model.decide(new).flagged.all()


@pytest.mark.parametrize(("features", "share"), [(2**15, 0.5), (2**15, 1), ("exact", 1)])
def test_given_columns_make_the_documented_kernel(features, share):
    points = np.random.default_rng(0).normal(size=(12, 8))
    inner = {"name": "rbf", "lengthscale": 3, "columns": [5, 1], "share": share}
    found = mf.MeanEmbedding(features=features, inner=inner).fit_transform(points[:, None])
    few, every = (cdist(each, each, "sqeuclidean") for each in (2 * points[:, [1, 5]], points))
    expected = share * np.exp(-few / 18) + (1 - share) * np.exp(-every / 18)
    assert found @ found.T == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("focus", "message"),
    [
        ({"columns": [20]}, "have 20 columns"),
        ({"columns": ["age"]}, "a column of inner"),
        ({"share": 0.5}, "numbers of some columns"),
        ({"columns": [1], "share": 2}, "at most 1"),
        ({"columns": [1], "share": 0.5}, "a share of 1"),
    ],
)
def test_bad_columns_are_explained(focus, message):
    with pytest.raises(mf.InputError, match=message):
        mf.DistributionRidge(features="exact", inner={"name": "rbf"} | focus).fit(*correlated(5))
