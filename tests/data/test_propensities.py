"""Logged chances: where they come from, where they go, and which ones are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import mf_scale as mf
from mf_scale.embedding.embedded import fingerprint
from tests import sample_table
from tests.sample_table import frame, read, steps_of

LABELS = np.array(["rest", "treat"])


def log(actions, propensities, **options):
    states = np.random.default_rng(0).normal(size=(len(actions), 3, 1))
    return mf.Transitions(
        states, actions, states[:, 0, 0], states, propensities=propensities, **options
    )


def drawn(treat, seed=0):
    """The actions of an operator with these chances of "treat", and all actions' chances."""
    taken = (np.random.default_rng(seed).random(len(treat)) < treat).astype(int)
    return LABELS[taken], np.column_stack([1 - treat, treat])


ACTIONS, TABLE = drawn(np.linspace(0.1, 0.9, 60))
CHANCES = np.where(ACTIONS == "treat", TABLE[:, 1], TABLE[:, 0])


def test_a_table_of_all_chances_is_reduced_to_the_logged_ones():
    named = pd.DataFrame({"p_treat": TABLE[:, 1], "p_rest": TABLE[:, 0]})
    for given in (CHANCES, CHANCES[:, None], pd.Series(CHANCES), TABLE, named):
        assert_array_equal(log(ACTIONS, given).propensities, CHANCES)
    assert log(ACTIONS, None).propensities is None


def test_trajectories_need_no_chance_at_their_last_steps():
    states, episodes = np.arange(5.0).reshape(5, 1, 1), [0, 1, 0, 1, 0]
    for actions, chances in (
        (["a", "b", "a", None, None], [0.5, 0.4, 0.3, None, np.nan]),
        (["a", "b", "a"], [[0.5, 0.5], [0.6, 0.4], [0.3, 0.7]]),
    ):
        data = mf.Transitions.from_trajectories(
            states, actions, np.ones(len(actions)), episodes=episodes, propensities=chances
        )
        assert data.propensities.tolist() == [0.5, 0.4, 0.3]


def test_chances_follow_their_transitions(tmp_path):
    data = log(ACTIONS, CHANCES)
    arrays = {"states": data.states.values.reshape(60, 3, 1), "actions": ACTIONS}
    arrays |= {"next_states": arrays["states"], "rewards": data.rewards, "propensities": TABLE}
    for k, rows in enumerate((slice(25), slice(25, None))):
        np.savez(tmp_path / f"{k}.npz", **{name: each[rows] for name, each in arrays.items()})
    assert_array_equal(mf.Transitions.from_chunks(tmp_path).propensities, CHANCES)
    mf.embed(mf.concat([data[40:], data[:40]]), features=8)[::2].save(tmp_path / "batch.mf")
    assert_array_equal(mf.load(tmp_path / "batch.mf").propensities, np.roll(CHANCES, 20)[::2])
    assert fingerprint(data) != fingerprint(log(ACTIONS, CHANCES.round(2)))
    with pytest.raises(mf.InputError, match=r"logs\[0\] has no propensities"):
        mf.concat([log(ACTIONS, None), data])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.r_[CHANCES[:-1], 0], r"propensities\[59\] is 0; "),
        (np.log(CHANCES), r"propensities\[0\] is -0.1"),
        (np.r_[np.nan, CHANCES[1:]], r"propensities\[0\] is nan"),
        (100 * CHANCES, "is 90, but .* percentages"),
        (CHANCES[1:], "there are 60 transitions"),
        (np.ones((60, 3)) / 3, r"3 columns, but the logged actions are \['rest', 'treat'\]"),
    ],
)
def test_impossible_chances_are_refused(given, message):
    with pytest.raises(mf.InputError, match=message):
        log(ACTIONS, given)


def test_a_dial_has_densities_unless_the_fit_takes_its_values_for_labels():
    doses = np.random.default_rng(0).uniform(0, 0.25, 60)
    assert_array_equal(log(doses, np.full(60, 4)).propensities, 4)
    with pytest.raises(mf.InputError, match=r"transition 0 is 90, but .* percentages"):
        mf.MFFQI().fit(log((ACTIONS == "treat") / 2, 100 * CHANCES))


@pytest.mark.parametrize(
    "treat", [np.full(1000, 0.2), np.full(1000, 0.75), np.linspace(0.1, 0.9, 1000)]
)
def test_the_chance_of_one_fixed_action_is_refused(treat):
    with pytest.raises(mf.InputError, match="not that of one fixed action"):
        log(drawn(treat)[0], treat)


def test_unusual_operators_are_not_refused():
    rng, count = np.random.default_rng(1), 20_000
    deterministic, masked = rng.integers(2, size=count), rng.choice([0, 0.3], count)
    for treat in (deterministic, masked, rng.beta(0.2, 0.2, count), np.full(count, 0.014)):
        actions, table = drawn(treat)
        assert len(log(actions, table)) == len(log(actions, table.round(2).clip(0.01))) == count
    held = LABELS[[1] * 8 + [0] * 2].repeat(500)  # A fair coin was tossed once for each episode.
    assert len(log(held, np.full(5000, 0.5), episodes=np.arange(10).repeat(500))) == 5000


def with_chances():
    table = frame()
    return table.assign(p=(0.3 + 0.1 * table.run + 0.01 * table.t).where(table.act.notna()))


def test_a_table_gives_its_chances_in_any_layout():
    table = with_chances()
    steps, agents = steps_of(table).drop(columns=["x", "y"]), table[["run", "t", "x", "y"]]
    late = steps.assign(**steps.groupby("run")[["act", "p"]].shift())
    for data in (
        read(table.sample(frac=1, random_state=0), propensity="p"),
        read(agents, steps=steps, propensity="p"),
        read(agents, steps=late, propensity="p", late="action"),
        read(agents, steps=late, propensity="p", late=["act", "p"]),
    ):
        assert_array_equal(data.propensities, steps.p.dropna())
        sample_table.assert_same(data, read(table))


@pytest.mark.parametrize(
    ("cell", "changes", "message"),
    [
        (0, {}, "column 'p': the propensity is 0; "),
        (31, {}, "column 'p': the propensity is 31, but"),
        ("31%", {}, "0.25 for 25%"),
        (None, {}, "the propensity of .* is missing in mid-episode"),
        (0.31, {"context": "p"}, "another argument names too"),
    ],
)
def test_a_table_names_the_cell_of_a_bad_chance(cell, changes, message):
    table = with_chances().astype({"p": object})
    table.loc[(table.run == 0) & (table.t == 1), "p"] = cell
    with pytest.raises(mf.InputError, match=message):
        read(table, propensity="p", **changes)
