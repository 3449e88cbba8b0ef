"""The scoring of the uplift benchmark, against answers that are known."""

import numpy as np
import pytest

from bench.uplift_rivals import allocate, clustered_error, doubly_robust
from bench.uplift_trials import Trial


def test_the_budget_goes_to_those_who_gain_most_and_ties_share_the_rest():
    effects = np.array([[0, 1, 3], [0, 2, 1], [0, 2, -1], [0, -1, -2]])
    assert allocate(effects, 0.5).tolist() == [[0, 0, 1], [0.5, 0.5, 0], [0.5, 0.5, 0], [1, 0, 0]]
    assert allocate(effects, 1).argmax(1).tolist() == [2, 1, 1, 0]


def test_scores_give_each_groups_effect_despite_confounding():
    rng, rows = np.random.default_rng(0), np.arange(4000)
    is_old = rng.random(len(rows)) < 0.5
    arms = (rng.random(len(rows)) < 0.2 + 0.6 * is_old).astype(int)
    outcomes = rng.normal(3 * is_old + arms * is_old, 0.3)
    scores = doubly_robust(Trial(1.0 * is_old[:, None], arms, outcomes, rows), is_randomised=False)
    assert scores[is_old].mean(0) == pytest.approx([0, 1], abs=0.06)
    assert scores[~is_old].mean(0) == pytest.approx([0, 0], abs=0.06)


def test_copies_within_a_cluster_do_not_shrink_the_error():
    values = np.random.default_rng(0).normal(size=100)
    error = clustered_error(values.repeat(3), np.arange(100).repeat(3))
    assert error == pytest.approx(values.std() / 10)
