"""The two-sample test on rows that depend on each other."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import mf_scale as mf
from mf_scale.two_sample import samples


def readings(rng, count, memory=0.95):
    """Two stationary AR(1) series of unit variance."""
    shocks = rng.normal(size=(count + 500, 2))
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], shocks, axis=0)[500:]


def compared(x, y, **options):
    return mf.mmd_test(x, y, permutations=199, **options)


@pytest.mark.parametrize(
    ("draw", "runs"),
    [
        (lambda rng: (readings(rng, 500), readings(rng, 500)), 40),
        (lambda rng: rng.normal(size=(2, 30, 2)).repeat(10, axis=1), 15),
        (lambda rng: np.split(rng.normal(size=(200, 2)).cumsum(0), 2), 15),
        (lambda rng: (rng.normal(size=(150, 2)), readings(rng, 150, 0.9)), 15),
    ],
    ids=["series", "repeated rows", "random walk", "shuffled reference"],
)
def test_dependent_rows_raise_few_false_alarms(draw, runs):
    found = [compared(*draw(np.random.default_rng(seed))).p_value for seed in range(runs)]
    assert np.mean(np.less_equal(found, 0.05)) <= 0.15


@pytest.mark.parametrize(("memory", "shift"), [(0.5, 0.6), (0.95, 3), (0.998, 20)])
def test_a_shift_in_a_series_is_found(memory, shift):
    rng = np.random.default_rng(0)
    x, y = readings(rng, 600, memory), readings(rng, 600, memory) + np.array([0, shift])
    result = compared(x, y)
    assert (result.p_value <= 0.02, result.columns) == (True, [1])


@pytest.mark.parametrize("reading", [9999, np.nan])
def test_a_burst_of_broken_readings_in_a_series_is_found(reading):
    rng = np.random.default_rng(0)
    x, y = readings(rng, 2000), readings(rng, 400)
    y[100:108, 0] = reading
    result = compared(x, y)
    assert (result.block > 1, result.p_value, result.columns) == (True, 1 / 200, [0])


def test_a_slow_column_does_not_hide_a_change_in_another():
    rng = np.random.default_rng(0)
    x, y = (np.c_[rng.normal(size=300).cumsum(), rng.normal(k / 2, size=300)] for k in (0, 1))
    assert compared(x, y).columns == [1]


def test_a_change_halfway_is_not_taken_for_dependence():
    x, y = np.random.default_rng(0).normal(size=(2, 300, 2))
    y[150:, 0] += 1.5
    for result in (compared(x, y), compared(y, x)):
        assert (result.block, result.p_value, result.columns) == (1, 1 / 200, [0])


@pytest.mark.parametrize("keys", [["a"], ["kind"], ["kind", "a"]])
def test_sorted_rows_are_independent(keys):
    rng = np.random.default_rng(0)
    kinds, a = rng.integers(3, size=400), rng.normal(size=400)
    frame = pd.DataFrame({"a": a, "b": a + kinds, "kind": np.array([*"xyz"])[kinds]})
    halves = (each.sort_values(keys, ascending=False) for each in (frame[:200], frame[200:]))
    assert compared(*halves).block == 1


def test_a_long_series_is_read_in_order(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = readings(rng, 20_000, 0.99), readings(rng, 9000, 0.99)
    expected = compared(x, y)
    monkeypatch.setattr(samples, "_NUMBERS_AT_ONCE", 3000)
    found = compared(iter(np.array_split(x, 7)), y)
    assert (found.block, found.p_value) == (expected.block, expected.p_value)
    assert found.block > 2 * 199  # The correlation time is (1 + 0.99) / (1 - 0.99).


def test_the_block_can_be_given():
    rng = np.random.default_rng(0)
    x, y = readings(rng, 300), readings(rng, 300)
    assert compared(x, y, block=1).p_value < 0.01 < compared(x, y, block=60).p_value
    with pytest.raises(mf.InputError, match="block is 200; give a whole number from 1 to 150"):
        compared(x, y, block=200)
