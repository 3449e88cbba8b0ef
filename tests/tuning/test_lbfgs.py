"""The optimiser, against SciPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from mf_scale.tuning.lbfgs import descend


@pytest.mark.parametrize("seed", range(5))
def test_descent_finds_scipys_minimum_in_a_box(seed):
    rng = np.random.default_rng(seed)
    matrix, goal = 3 * rng.normal(size=(12, 6)), 10 * rng.normal(size=12)

    def cost(x):
        return np.square(matrix @ x - goal).sum() / 2, matrix.T @ (matrix @ x - goal)

    place, value = descend(cost, np.zeros(6), -np.ones(6), np.ones(6), 60, enough=1e-10)
    expected = optimize.lsq_linear(matrix, goal, (-1, 1), tol=1e-13)
    assert_allclose(place, expected.x, atol=1e-3)
    assert value == pytest.approx(expected.cost)
