"""Lengthscales that are trained on blocks of rows, and groups that are held out whole."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels
from sklearn.metrics.pairwise import rbf_kernel

import mf_scale as mf
from mf_scale.kernels.stationary import Matern32
from mf_scale.ridge import fit
from mf_scale.runtime.sampling import pick_groups
from mf_scale.tuning.metric import Metric
from mf_scale.tuning.row_sample import RowSample


def patients(count, visits, seed):
    """Two columns identify a patient, whose own level is noise. Only the first column matters."""
    rng, groups = np.random.default_rng(seed), np.arange(count).repeat(visits)
    x = np.column_stack([rng.normal(size=len(groups)), rng.normal(size=(count, 2))[groups]])
    truth = np.sin(2 * x[:, 0])
    return x, truth + 0.5 * rng.normal(size=count)[groups] + 0.1 * rng.normal(size=len(x)), groups


@pytest.mark.parametrize("size", [1, 5])
def test_the_slope_is_that_of_refits_without_each_group(size):
    rng, groups = np.random.default_rng(0), np.arange(30) // size
    x, y, weights = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), rng.uniform(0.5, 2, 30)

    def log_loss(position):
        gram = kernels.Matern(np.exp(position[1] + position[2:]), nu=1.5)(x)
        system, total = gram + np.diag(np.exp(position[0]) / weights), 0
        for own in groups == np.unique(groups)[:, None]:
            found = gram[own][:, ~own] @ np.linalg.solve(system[~own][:, ~own], y[~own])
            total += weights[own] @ np.square(y[own] - found).sum(1)
        return np.log(total)

    start = np.array([-1, 0.2, 0.3, -0.4])
    expected = [(log_loss(start + k) - log_loss(start - k)) / 2e-5 for k in 1e-5 * np.eye(4)]
    numbers = torch.tensor(groups) if size > 1 else None
    block = RowSample(*map(torch.tensor, (x, y, weights)), numbers, 30, None)
    found = Metric(Matern32(), torch.ones(2).double(), torch.tensor(start)).slope(block)
    assert_allclose(found, expected, rtol=1e-5)


def test_many_rows_reveal_an_interaction_among_many_idle_columns():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(5000, 60))
    truth = np.sin(2 * x[:, 0] * x[:, 1]) + np.abs(x[:, 2])
    y = truth + 0.3 * rng.standard_t(3, size=5000)
    model = mf.KernelRidge(local=False).fit(x[:4500], y[:4500])
    assert model.score(x[4500:], truth[4500:]) > 0.8  # Without the interaction it is under 0.55.


def test_groups_give_a_fit_and_bars_that_suit_new_groups():
    (x, y, groups), (new, truth, _) = patients(40, 12, seed=0), patients(1000, 1, seed=1)
    model = mf.KernelRidge().fit(x, y, groups=pd.to_datetime(groups, unit="D", utc=True))
    mean, std = model.predict(new, return_std=True)
    assert (
        np.std(mean - truth)
        < 1.15 * np.hypot(0.5, 0.1)
        < np.std(mf.KernelRidge().fit(x, y).predict(new) - truth)
    )
    assert 0.88 < np.mean(np.abs(mean - truth) < 1.96 * std) < 0.99


def test_a_fit_on_centres_leaves_out_all_of_a_group(monkeypatch):
    """There are more rows than are tested, so some of a group are not among those."""
    x, y, groups = patients(10, 500, seed=0)
    found, error_bars = [], fit.error_bars
    monkeypatch.setattr(fit, "error_bars", lambda *given: found.extend(error_bars(*given)) or found)
    kernel = {"name": "rbf", "lengthscale": 1}
    model = mf.KernelRidge(kernel, 1e-3, False, "nystrom", centers=30).fit(x, y, groups=groups)
    centres = model.fitted_.function.points.numpy() + model.fitted_.function.scaling.centre.numpy()
    design, prior = rbf_kernel(x, centres, gamma=0.5), 5 * rbf_kernel(centres, gamma=0.5)
    rows, errors = (each.numpy() for each in found[1])
    for own in groups == np.arange(10)[:, None]:
        weights = np.linalg.solve(design[~own].T @ design[~own] + prior, design[~own].T @ y[~own])
        assert_allclose(errors[own[rows], 0], (y - design @ weights)[rows][own[rows]], atol=1e-4)


@pytest.mark.parametrize(("rows", "fewest", "expected"), [(1000, 2, 50), (100, 2, 5), (100, 9, 9)])
def test_a_sample_of_groups_takes_them_whole(rows, fewest, expected):
    groups = 3 * (np.arange(1000) % 50)
    counts = np.bincount(groups[pick_groups(groups, rows, fewest, seed=0)])
    assert counts[counts > 0].tolist() == [20] * expected


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({}, [1, 2, 3], "one entry per row"),
        ({}, "patient", "one label per row"),
        ({}, [7] * 20, "only one label"),
        ({}, [1, None] * 10, r"groups\[1\] is missing"),
        ({"local": True}, [1, 2] * 10, "leave local or groups out"),
    ],
)
def test_bad_groups_are_explained(options, groups, message):
    with pytest.raises(mf.InputError, match=message):
        mf.KernelRidge(**options).fit(*patients(10, 2, seed=0)[:2], groups=groups)
