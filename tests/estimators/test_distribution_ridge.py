"""Regression on populations."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score

import mf_scale as mf
from tests import samples


def test_one_more_row_than_the_direct_solver_takes_costs_little_accuracy():
    places = np.random.default_rng(0).uniform(-2, 2, (5001, 1, 3))
    y = np.sin(2.5 * places).prod(axis=2).ravel()
    exact = mf.DistributionRidge(view="moments", features=2).fit(places[:4000], y[:4000])
    models = [
        mf.DistributionRidge(**exact.settings_ | {"centers": m}).fit(places[:4001], y[:4001])
        for m in ("auto", 100)
    ]
    errors = [np.std(model.predict(places[4001:]) - y[4001:]) for model in (exact, models[0])]
    assert errors[1] < 1.5 * errors[0]
    assert models[1].summary()["engine"]["more_centers_may_help"]


@pytest.mark.parametrize("outliers", [[1e7], [-1e300], [999_999_999] * 2])
def test_an_outlier_does_not_flatten_the_context(outliers):
    context = np.r_[outliers, np.random.default_rng(0).normal(size=200 - len(outliers))]
    populations = mf.Populations(np.zeros((200, 1, 1)), context=context)
    model = mf.DistributionRidge().fit(populations[:150], np.tanh(context[:150]))
    assert model.score(populations[150:], np.tanh(context[150:])) > 0.95


@pytest.mark.parametrize("container", [np.asarray, list, mf.Populations])
def test_distribution_ridge_learns_a_spread_with_its_defaults(container):
    populations = samples.gaussians(150, 100)
    spread = populations.std(axis=1).mean(axis=1)
    assert cross_val_score(mf.DistributionRidge(), container(populations), spread, cv=2).min() > 0.9


def test_small_populations_seen_whole_are_not_denoised_away():
    populations = np.random.default_rng(0).normal(size=(600, 3, 1))
    y = np.sin(2 * populations).mean(axis=(1, 2))
    assert (
        mf.DistributionRidge().fit(populations[:500], y[:500]).score(populations[500:], y[500:])
        > 0.98
    )
