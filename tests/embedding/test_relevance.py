"""Wide populations, in which only a few columns matter."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import mf_scale as mf
from mf_scale.embedding import relevance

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
    return model.settings_["inner"].get("focus")


def test_it_does_as_well_as_when_given_the_columns(tmp_path):
    (sets, y), (new, truth) = correlated(100, 60), correlated(100, 60, seed=1)
    model = mf.DistributionRidge().fit(sets, y)
    told = mf.DistributionRidge().fit(sets[..., PAIR], y).score(new[..., PAIR], truth)
    assert model.score(new, truth) > told - 0.03 > 0.85

    model.save(tmp_path / "model.mf")
    expected = pytest.approx(model.predict(new), abs=1e-4)
    assert mf.load(tmp_path / "model.mf").predict(new) == expected
    assert mf.DistributionRidge(**model.settings_).fit(sets, y).predict(new) == expected


def test_what_the_screening_misses_is_not_lost():
    rng = np.random.default_rng(2)
    sets, strength = rng.normal(size=(500, 100, 10)), rng.uniform(-0.9, 0.9, (500, 1))
    sets[..., 2] = strength * sets[..., 1] + np.sqrt(1 - strength**2) * sets[..., 2]
    signs = rng.choice([-1.0, 1], size=(500, 2))
    sets[..., 4:6] += signs[:, None]
    y = 2 * strength[:, 0] + signs.prod(1)
    model = mf.DistributionRidge().fit(sets[:300], y[:300])
    assert model.settings_["inner"]["focus"] == [1, 2]
    assert model.score(sets[300:], y[300:]) > 0.9  # Those two columns explain about half.


def test_a_checkpoint_keeps_the_exact_embedding_that_it_has(tmp_path, monkeypatch):
    sets, y = correlated(60, 60)
    assert columns_for(sets, y) == PAIR
    with monkeypatch.context() as patch:
        patch.setattr(relevance, "_WIDTHS", ())
        mf.DistributionRidge().fit(sets, y, tmp_path)
    assert mf.DistributionRidge().fit(sets, y, tmp_path).settings_["features"] == "exact"


def test_the_summary_names_a_tables_columns():
    sets, y = correlated(80)
    table = pd.DataFrame(sets.reshape(-1, WIDTH)).add_prefix("gene ")
    table = table.assign(sample=np.arange(80).repeat(100), is_ill=np.repeat(y > 0, 100))
    model = mf.DistributionClassifier(by="sample", features=64).fit(table, "is_ill")
    assert model.summary()["why"]["inner"] == "half of it sees only gene 3, gene 17"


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
    assert model.settings_["inner"]["focus"] == PAIR
    again = mf.MFFQI(0.5, backup="log", inner="multiscale").fit(mf.embed(log))
    assert again.q_values(new) == pytest.approx(model.q_values(new), abs=1e-4)
    assert model.decide(new).flagged.mean() < 0.1
    new[..., 0] += 10
    assert model.decide(new).flagged.all()


def test_a_given_focus_makes_the_documented_kernel():
    points = np.random.default_rng(0).normal(size=(12, 8))
    inner = {"name": "rbf", "lengthscale": 3, "focus": [5, 1]}
    found = mf.MeanEmbedding(features=2**15, inner=inner).fit_transform(points[:, None])
    few, every = (cdist(each, each, "sqeuclidean") for each in (2 * points[:, [1, 5]], points))
    assert found @ found.T == pytest.approx((np.exp(-few / 18) + np.exp(-every / 18)) / 2, abs=0.01)


def test_an_empty_focus_prevents_the_screening():
    model = mf.DistributionRidge(features=32, inner={"name": "multiscale", "focus": []})
    assert "focus" not in model.fit(*correlated(80)).settings_["inner"]


@pytest.mark.parametrize(
    ("features", "focus", "message"),
    [(8, [20], "have 20"), (8, ["age"], "a column of inner"), ("exact", [1], "needs Fourier")],
)
def test_a_bad_focus_is_explained(features, focus, message):
    model = mf.DistributionRidge(features=features, inner={"name": "rbf", "focus": focus})
    with pytest.raises(mf.InputError, match=message):
        model.fit(*correlated(5))
