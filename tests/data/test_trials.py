"""Logs with one decision for each person, their propensities and their clusters."""

from functools import partial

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


@pytest.mark.parametrize("form", ["arrays", "one step", "lists", "tuples", "pandas", "maps"])
def test_a_trial_is_read_alike_in_every_form(form, tmp_path):
    convert = {
        "arrays": lambda each, _: each,
        "one step": lambda each, _: each[None],
        "lists": lambda each, _: each.tolist(),
        "tuples": lambda each, k: tuple(each.tolist()) if k else list(map(tuple, each)),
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


def test_the_chance_of_treatment_is_not_taken_for_that_of_each_action():
    draw = np.random.default_rng(1)
    x, chances = draw.normal(size=(2000, 1)), draw.uniform(0.1, 0.4, 2000)
    treated = draw.random(2000) < chances
    own = np.where(treated, chances, 1 - chances)
    assert mf.AgentTransitions(x, treated, x[:, 0], propensities=own).has_propensities
    with pytest.raises(mf.InputError, match="not that of one fixed action"):
        mf.AgentTransitions(x, treated, x[:, 0], propensities=chances)


def test_a_lopsided_draw_of_a_few_clusters_is_believed():
    villages = np.arange(2000) // 200
    trial = villages[:, None], villages < 8, np.zeros(2000)
    assert mf.AgentTransitions(*trial, propensities=0.5, clusters=villages).has_propensities
    with pytest.raises(mf.InputError, match="name them as clusters"):
        mf.AgentTransitions(*trial, propensities=0.5)


TRIAL = pd.DataFrame(
    [
        ["ann", 30, "north", "letter", 1, 0.25, "b"],
        ["bo", None, "south", "none", 0, 0.75, "a"],
        ["cy", None, None, "none", 1, 0.75, "b"],
        ["di", 50, "north", "none", 0, 0.5, "c"],
    ],
    columns=["who", "age", "zone", "arm", "voted", "chance", "home"],
)
ROLES = {"state": ["age", "zone"], "action": "arm", "reward": "voted"}
EXTRAS = {"propensity": "chance", "cluster": "home"}


@pytest.mark.parametrize("form", ["frame", "blank rows", "records", "csv", "parquet", "named"])
def test_every_row_of_a_table_is_one_decision(form, tmp_path):
    TRIAL.to_csv(tmp_path / "csv", sep=";", decimal=",")
    TRIAL.to_parquet(tmp_path / "parquet")
    sources = {"blank rows": TRIAL.reindex([0, 9, 1, 2, 3]), "records": TRIAL.to_dict("records")}
    source = tmp_path / form if form in ("csv", "parquet") else sources.get(form, TRIAL)
    log = mf.read_table(source, **ROLES, **EXTRAS, agent="who" if form == "named" else None)
    states = [[30, 0, 1, 0, 0], [30, 1, 0, 1, 0], [30, 1, 0, 0, 1], [50, 0, 1, 0, 0]]
    rows = log.read(slice(0, 4))
    assert (len(log), log.next_states, rows.states.tolist()) == (1, None, states)
    assert log.actions.tolist() == TRIAL.arm.tolist()
    assert (rows.rewards.tolist(), rows.clusters.tolist()) == ([1, 0, 1, 0], [0, 1, 0, 2])
    assert rows.propensities.tolist() == TRIAL.chance.tolist()
    assert str(log.report).startswith("Made 4 decisions from 4 rows, with no next states.")
    assert "Actions: 'letter' (1), 'none' (3)." in str(log.report)


def test_each_site_of_a_trial_is_a_population():
    table = TRIAL.assign(site=["y", "x", "y", "x"], rain=[1, 0, 1, 0], voted=1)
    log = mf.read_table(table, **ROLES, episode="site", context="rain", cluster="site")
    assert (log.episodes.tolist(), log.states.context.tolist()) == (["x", "y"], [[0], [1]])
    assert (log.actions.tolist(), log.has_agent_rewards) == (
        ["none", "none", "letter", "none"],
        True,
    )


def test_a_large_trial_is_read_alike_from_a_scratch_file():
    table = pd.DataFrame(rng.random((9000, 3)), columns=["x", "y", "home"]).round({"home": 2})
    roles = {"state": "x", "action": "arm", "reward": "y", "cluster": "home"}
    logs = [
        mf.read_table(table.assign(arm=table.x > 0.5), **roles, memory=k) for k in ("auto", "200kB")
    ]
    assert logs[0].fingerprint() == logs[1].fingerprint()
    np.testing.assert_array_equal(logs[1].read(slice(0, 9000)).rewards, table.y)


@pytest.mark.parametrize(
    ("cells", "changes", "message"),
    [
        ({"voted": [1, None, 1, 0]}, {}, r"row 1 .*'voted': an empty cell gives no reward"),
        ({"arm": ["letter", None, None, None]}, {}, "an untreated agent needs one too"),
        ({"home": ["a", "a", None, "b"]}, EXTRAS, r"row 2 .*gives no cluster"),
        ({"chance": [0.5, 0.5, 0.5, 50]}, EXTRAS, r"row 3 .*divide percentages"),
        ({}, {"agent": "home"}, "agent 'b' has several rows; name the column of steps in step="),
        ({}, {"terminal": "chance"}, "step is missing"),
        ({}, {"every": 1}, "step is missing"),
        ({}, {"state": ["age", "voted"]}, "reward is not known before the decision"),
        ({"day": 1}, {"step": "day", "cluster": "home"}, "or leave step out"),
    ],
)
def test_a_faulty_table_is_refused(cells, changes, message):
    with pytest.raises(mf.InputError, match=message):
        mf.read_table(TRIAL.assign(**cells), **ROLES | changes)


def test_a_stray_word_among_numbered_arms_is_refused(tmp_path):
    table = pd.DataFrame({"age": X[:, 0], "arm": ["0", "1"] * 29 + ["?", "1"], "voted": Y})
    table.to_csv(tmp_path / "trial.csv")
    with pytest.raises(mf.InputError, match="is not a number, as nearly all actions are"):
        mf.read_table(tmp_path / "trial.csv", state="age", action="arm", reward="voted")


def test_forgotten_steps_are_noticed():
    day, car = np.indices((6, 10)).reshape(2, -1)
    table = pd.DataFrame({"Day": day, "age": X[:, 0], "arm": ARM, "voted": Y})
    read = partial(mf.read_table, state="age", action="arm", reward="voted")
    assert len(read(table.assign(zone=day // 2, who=range(60))).actions) == 60
    with pytest.warns(mf.DataWarning, match="give step='Day' and agent='car'"):
        read(table.assign(car=car))
    with pytest.raises(mf.InputError, match="share their action and reward; give step='Day'"):
        read(table.assign(arm=ARM[day], voted=Y[day]))
    assert len(read(table.assign(arm=ARM[day], voted=Y[day]), cluster="Day").actions) == 60
