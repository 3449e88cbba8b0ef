"""Repeated measurements of one specimen count as one in tuning and in error bars."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel

import mf_scale as mf
from mf_scale.ridge.pairs import Pairs
from mf_scale.tuning.specimens import find_specimens

RNG = np.random.default_rng(1)
X = RNG.normal(size=(560, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * RNG.normal(size=560)
READINGS = Y[:60].repeat(4) + 0.05 * RNG.normal(size=240)
SCATTER = RNG.normal(size=(560, 200, 3))


def specimens_of(table):
    return find_specimens(table, np.arange(len(table)), len(table))


@pytest.mark.parametrize("form", ["equal rows", "near rows", "sets"])
def test_new_specimens_are_predicted_as_well_as_from_one_reading(form):
    model, x, new = mf.KernelRidge(), X[:60].repeat(4, 0), X[60:]
    if form == "near rows":
        x = x + 0.03 * SCATTER[:240, 0]
    if form == "sets":
        model = mf.DistributionRidge(features=2, view="moments")
        x, new = x[:, None] + SCATTER[:240], new[:, None] + SCATTER[60:]
    once = model.fit(x[::4], READINGS[::4]).predict(new)
    often, std = model.fit(x, READINGS).predict(new, return_std=True)
    assert np.std(often - Y[60:]) < 1.1 * np.std(once - Y[60:])
    assert np.mean(np.abs(often - Y[60:]) < 1.96 * std) > 0.85


def test_error_bars_leave_whole_specimens_out():
    x, owners = X[:60].repeat(4, 0), np.arange(240) // 4
    model = mf.KernelRidge({"name": "rbf", "lengthscale": 1}, 1e-3, False).fit(x, READINGS)
    function, bars, *_ = model.fitted_
    support = function.kernel, Pairs.of(function.points)
    rows, errors = bars.compute(*support, function.coefficients, "auto")[1]
    gram = rbf_kernel(x, gamma=0.5)
    for row, error in zip(rows[:5].tolist(), errors[:5, 0].tolist(), strict=True):
        rest = owners != owners[row]
        weights = np.linalg.solve(gram[rest][:, rest] + 0.24 * np.eye(236), READINGS[rest])
        assert_allclose(error, READINGS[row] - gram[row, rest] @ weights)


@pytest.mark.parametrize("seed", range(3))
def test_uneven_repeats_are_found_in_any_units(seed):
    rng = np.random.default_rng(seed)
    owners = rng.permutation(np.arange(100).repeat(rng.integers(1, 9, 100)))
    table = (X[owners] + 0.01 * rng.normal(size=(len(owners), 3))) * [1e6, 1, 1e-6]
    assert adjusted_rand_score(owners, specimens_of(table)) > 0.9


def test_a_row_that_fills_much_of_the_data_is_no_specimen():
    found = specimens_of(np.r_[np.zeros((100, 3)), X[:60].repeat(2, 0)])
    assert adjusted_rand_score(np.r_[:100, np.arange(200, 320) // 2], found) == 1


def test_scattered_rows_and_categories_are_no_specimens():
    rng = np.random.default_rng(0)
    towns = np.eye(60)[rng.integers(60, size=300)]
    for table in (
        *(rng.normal(size=(300, width)) for width in (1, 2, 10)),
        rng.integers(6, size=(300, 2)).astype(float),
        towns,
        np.column_stack([towns, rng.normal(size=300)]),
    ):
        assert specimens_of(table) is None
