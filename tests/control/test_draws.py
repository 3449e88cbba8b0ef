"""Draws within a budget: none exceeds it, and the agents keep their chances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mf_scale.control.draws import draws_within

DRAWS = 2000


def draw(budget, costs, chances, weights, seed=0):
    """The actions' frequencies, and the cost of each draw."""
    shares, costs = weights / weights.sum(), np.array(costs, float)
    repeated = np.tile(chances, (DRAWS, 1)), np.tile(shares, DRAWS), np.full(DRAWS, len(shares))
    limits = np.full(DRAWS, budget), np.tile(costs, (len(repeated[0]), 1))
    drawn = draws_within(*limits, *repeated, np.random.default_rng(seed)).reshape(DRAWS, -1)
    return np.eye(len(costs))[drawn].mean(0), costs[drawn] @ shares


@pytest.mark.parametrize("seed", range(6))
def test_any_costs_and_weights(seed):
    rng = np.random.default_rng(seed)
    costs = rng.choice([-1, 0, 0, 0.1, 1, 3], 2 + seed % 3, replace=False)
    chances, weights = rng.dirichlet(np.full(len(costs), 0.5), 20), rng.exponential(size=20) ** 2
    weights[:2] = 0, 1e-30
    shares = weights / weights.sum()
    budget, step = shares @ chances @ costs, shares.max() * np.ptp(costs)
    found, spent = draw(budget, costs, chances, weights, seed)
    assert budget - step <= spent.min() <= spent.max() <= budget + 1e-11
    # One agent in a draw may lose its action, and never one that costs next to nothing.
    assert np.abs(found - chances).sum() / 2 < 1.3
    assert_allclose(found[:2], chances[:2], atol=0.045)
    # With room for one more action, nobody loses anything.
    assert_allclose(draw(budget + step, costs, chances, weights, seed)[0], chances, atol=0.045)


@pytest.mark.parametrize(("doses", "given"), [(29, 29), (29.5, 29)])
def test_every_whole_dose_is_given(doses, given):
    chance = np.linspace(0, 2, 100) * doses / 100
    found, spent = draw(doses / 100, [0, 1], np.c_[1 - chance, chance], np.ones(100))
    assert_allclose(spent, given / 100)
    assert_allclose(found[:, 1], chance, atol=0.045)


def test_small_costs_make_up_for_large_ones():
    chances = np.repeat([[0.55, 0, 0.45], [0.5, 0.5, 0]], [10, 25], axis=0)
    found, spent = draw(26 / 35, [0, 1, 3], chances, np.ones(35))
    assert spent.max() <= 26 / 35 + 1e-12
    assert spent.mean() > 25.9 / 35
    assert_allclose(found, chances, atol=0.045)
