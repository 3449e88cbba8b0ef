"""Logs with one decision for each person, their propensities and their clusters."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf

rng = np.random.default_rng(0)
X, ARM, Y = rng.normal(size=(60, 2)), rng.choice(["letter", "none"], 60), rng.normal(size=60)
HALF, HOMES = np.full(60, 0.5), np.arange(60) // 3
ALL = slice(0, 60)


def as_mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("form", ["arrays", "one step", "lists", "pandas", "maps"])
def test_a_trial_is_read_alike_in_every_form(form, tmp_path):
    convert = {
        "arrays": lambda each, _: each,
        "one step": lambda each, _: each[None],
        "lists": lambda each, _: each.tolist(),
        "pandas": lambda each, k: pd.Series(each) if k else pd.DataFrame(each, columns=["a", "b"]),
        "maps": lambda each, k: as_mapped(each, tmp_path / f"{k}.npy"),
    }[form]
    *given, chances, homes = map(convert, (X, ARM, Y, HALF, HOMES * 7), range(5))
    log = mf.AgentTransitions(*given, propensities=chances, clusters=homes)
    assert len(log) == 1
    assert log.next_states is None
    assert log.has_propensities
    assert (log.states.column_names == ["a", "b"]) == (form == "pandas")
    expected = np.zeros(60), X, ARM == "none", Y, X, np.ones(60), HALF, HOMES
    for found, wanted in zip(log.read(ALL), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_without_propensities_or_clusters_each_row_stands_alone():
    rows = mf.AgentTransitions(X, ARM, Y).read(np.array([3, 8]))
    assert np.isnan(rows.propensities).all()
    assert rows.clusters.tolist() == [3, 8]


def test_whatever_is_given_enters_the_fingerprint():
    extras = [{}, {"next_states": X[None]}, {"propensities": HALF}, {"propensities": HALF - 0.01}]
    extras += [{"clusters": HOMES}, {"clusters": HOMES // 2}]
    prints = {str(mf.AgentTransitions(X[None], ARM, Y, **each).fingerprint()) for each in extras}
    assert len(prints) == len(extras)


def test_a_part_of_a_log_equals_the_log_of_those_rows():
    weights, hours, runs = np.arange(1.0, 61), np.array([7, 8, 9]), np.array(["a", "b", "c"])

    def log_of(rows, offsets, steps):
        before, after = (
            mf.Populations(each[rows], offsets, weights=weights[rows], context=hours[steps])
            for each in (X, X + 1)
        )
        extras = {"episodes": runs[steps], "propensities": HALF[rows], "clusters": HOMES[rows] % 2}
        return mf.AgentTransitions(before, ARM[rows], Y[rows], after, **extras)

    rows = np.r_[2:9, 45:50]
    part = log_of(ALL, [0, 20, 40, 60], [0, 1, 2]).take(rows)
    assert part.fingerprint() == log_of(rows, [0, 7, 12], [0, 2]).fingerprint()
    assert part.episodes.tolist() == ["a", "c"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": pd.Series([np.nan, *ARM[1:]], dtype=object)}, r"actions\[0\] is missing"),
        ({"clusters": [None, *HOMES[1:]]}, r"clusters\[0\] is missing"),
        ({"clusters": HOMES[1:]}, "one entry for each agent"),
        ({"propensities": HALF * 100}, "divide percentages"),
        ({"propensities": HALF * 0}, "above 0"),
    ],
)
def test_a_faulty_trial_is_refused(changes, message):
    with pytest.raises(mf.InputError, match=message):
        mf.AgentTransitions(**{"states": X, "actions": ARM, "rewards": Y} | changes)
