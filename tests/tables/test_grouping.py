"""Numbering and sorting rows, against pandas and NumPy."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mf_scale.tables.steps.numbering import Numbering
from mf_scale.tables.steps.spill import sort_by_step


@pytest.mark.parametrize("columns", [1, 3])
def test_keys_are_numbered_as_they_first_appear(columns):
    keys = 1e9 + np.random.default_rng(0).integers(5000 ** (1 / columns), size=(20_000, columns))
    numbering = Numbering(columns)
    found = np.concatenate([numbering(block) for block in np.split(keys, [1, 1, 700, 9000])])
    assert_array_equal(found, pd.MultiIndex.from_arrays(keys.T).factorize()[0])
    assert_array_equal(numbering.keys[found], keys)


@pytest.mark.parametrize("budget", [1e4, 1e9])
def test_rows_are_sorted_stably_within_any_budget(budget):
    rng = np.random.default_rng(0)
    groups = np.where(rng.random(30_000) < 0.3, 7, 2 * rng.integers(300, size=30_000)).astype("i")
    ranks, tables = rng.permutation(600), [rng.random((30_000, 3), "f"), rng.random(30_000)]
    order, sizes = np.argsort(ranks[groups], stable=True), np.bincount(ranks[groups], minlength=600)
    for found, table in zip(
        sort_by_step([*tables], groups, ranks, sizes, budget), tables, strict=True
    ):
        assert_array_equal(found, table[order])
