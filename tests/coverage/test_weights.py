"""Logged chances remove what the operator knew, in a fit on the logged transitions."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import mf_scale as mf
from mf_scale.coverage.habit import Habit
from mf_scale.coverage.weights import stabilised_weights, weights_of_pairs
from mf_scale.data.actions import ActionSet
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.solvers import nystrom
from tests import alarms, samples
from tests.coverage.test_habit import at
from tests.data.test_propensities import with_chances
from tests.fqi import test_warm_start as long_log
from tests.parallel.ranks import run as on_ranks

MEANS = np.array([-0.7, -0.4, 0.4, 0.7])


def foreseen(rows):
    """Action 1 gains the mean, but is mostly taken when a hidden cause adds 1 to the reward."""
    rng = np.random.default_rng(0)
    means, luck = rng.uniform(-1, 1, rows), rng.choice([-1, 1], rows)
    actions = (rng.random(rows) < 0.5 + 0.35 * luck).astype(int)
    arrays = at(means), actions, means * actions + luck, at(rng.permutation(means))
    return arrays, 0.5 + 0.35 * luck * (2 * actions - 1)


def fit(arrays, chances, **options):
    model = mf.MFFQI(0, features=8, view="moments", **options)  # It falls back to the log.
    return model.fit(mf.Transitions(*arrays, propensities=chances))


def test_an_action_loses_the_credit_for_what_the_operator_foresaw():
    arrays, chances = foreseen(1000)
    fooled, weighted = fit(arrays, None), fit(arrays, chances)
    assert fooled.predict(at(MEANS)).tolist() == [1, 1, 1, 1]
    assert weighted.predict(at(MEANS)).tolist() == [0, 0, 1, 1]
    assert_allclose(np.diff(weighted.q_values(at(MEANS)))[:, 0], MEANS, atol=0.3)
    assert weighted.summary()["data"]["uses_propensities"]
    assert "uses_propensities" not in fooled.summary()["data"]


def test_a_dial_is_corrected_by_its_density():
    rng = np.random.default_rng(0)
    means, luck = rng.uniform(-1, 1, 1000), rng.choice([-1, 1], 1000)
    usual = 0.5 * means + 0.15 * luck
    doses = rng.normal(usual, 0.3)
    arrays = at(means), doses, luck - (doses - 0.4 * means) ** 2, at(rng.permutation(means))
    fooled, weighted = (
        fit(arrays, given, action_space=Box(-3, 3, ())).predict(at(MEANS))[:, 0] - 0.4 * MEANS
        for given in (None, norm.pdf(doses, usual, 0.3))
    )
    assert fooled.mean() > 0.25
    assert np.abs(weighted).max() < 0.2


def test_a_random_operators_chances_change_nothing(model, probes):
    data = mf.Transitions(**samples.log(), propensities=np.full(90, 1 / 3))
    found = samples.on_the_log(0.9).fit(data)
    assert_allclose(found.q_values(probes), model.q_values(probes), rtol=1e-6)


def test_weights_are_near_one_if_the_operator_hides_nothing():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6000, 3))
    table = torch.from_numpy(points @ rng.normal(size=(3, 3))).softmax(1).numpy() * 0.85 + 0.05
    actions = (rng.random((6000, 1)) > table.cumsum(1)).sum(1)
    chances, labels = table[np.arange(6000), actions], ActionSet(np.arange(3))
    pairs = Pairs(torch.from_numpy(points), torch.from_numpy(actions))
    weights = weights_of_pairs(pairs, chances, labels, Habit.fit(pairs, labels.in_region, 0), 0)
    assert weights.std() < 0.1 < 1 < np.std(1 / chances) / np.mean(1 / chances)


def test_no_row_outweighs_the_root_of_the_count():
    logged = torch.tensor([1e-300] + [0.5] * 99, dtype=torch.float64)
    weights = stabilised_weights(torch.full_like(logged, 0.2), logged)
    assert_allclose(weights, np.r_[10, np.ones(99)] / 1.09)


def fit_a_long_log(**options):
    arrays, chances = foreseen(4000)
    model = long_log.fit(mf.Transitions(*arrays, propensities=chances), pessimism=0, **options)
    return model.q_values(at(MEANS)), model.summary()["iteration"]["steps"]


def fit_in_two_levels():
    long_log.shorten(patch := pytest.MonkeyPatch())
    patch.setattr(nystrom, "_LEAST_SAMPLE", 3000)  # Its sampling error is then near a real one's.
    return fit_a_long_log()


def test_ranks_and_newtons_steps_keep_the_weights():
    expected, _ = fit_a_long_log(backend="torch", tol=1e-5)
    assert_allclose(np.diff(expected)[:, 0], MEANS, atol=0.3)
    (first, steps), (second, _) = on_ranks(2, fit_in_two_levels)
    assert steps <= 3
    assert_array_equal(first, second)
    long_log.assert_close(first, expected, 0.01)


@alarms.few_agents
@alarms.rare_actions
def test_only_the_fit_needs_a_tables_column_of_chances(run):
    with_chances().to_csv("log.csv", index=False)
    with_chances().drop(columns="p").to_csv("later.csv", index=False)
    roles = "--step t --episode run --state x,y --action act --reward gain --propensity p"
    summary = json.loads(run(f"fit log.csv {roles} --gamma 0.5 --out p.mf --json").out)["data"]
    assert (summary["uses_propensities"], summary["context"]) == (True, [])
    assert run("predict p.mf later.csv").out == run("predict p.mf log.csv").out
    assert '--propensity ""' in run("evaluate p.mf later.csv", status=2).err
    run("evaluate p.mf later.csv --propensity=")
