"""Tables in which each agent has its own action, in Python and from the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from tests.control import roads
from tests.control.roads import ROLES

SMALL = pd.DataFrame(
    [
        [1, "ann", 0.1, "fast", 1.0],
        [1, "bo", 0.2, "slow", 2.0],
        [2, "cy", 0.3, "slow", 3.0],
        [2, "ann", 0.4, "slow", 4.0],
        [2, "di", 0.9, None, None],
        [3, "ann", 0.5, None, None],
        [3, "cy", 0.6, None, None],
    ],
    columns=list(ROLES.values()),
)


def test_agents_are_followed_as_they_join_and_leave():
    found = mf.read_table(SMALL, **ROLES)
    assert_allclose(found.states.values[:, 0], [0.1, 0.2, 0.3, 0.4])
    assert_allclose(found.next_states.values[:, 0], [0.4, np.nan, 0.6, 0.5])
    assert (found.actions.tolist(), found.rewards.tolist()) == (
        ["fast", "slow", "slow", "slow"],
        [1, 2, 3, 4],
    )


def test_chances_and_clusters_follow_their_rows():
    table = SMALL.assign(p=[0.25, 0.75, 0.5, 1, None, None, None]).iloc[::-1]
    found = mf.read_table(table, **ROLES, propensity="p", cluster="car")
    rows = found.read(slice(0, 4))
    assert dict(zip(rows.rewards, rows.propensities, strict=True)) == {
        1: 0.25,
        2: 0.75,
        3: 0.5,
        4: 1,
    }
    first, second, third, fourth = rows.clusters[rows.rewards.argsort()]
    assert len({first, second, third}) == 3
    assert first == fourth
    assert "with no next row: 1 agent." in str(found.report)


@pytest.mark.parametrize(
    ("days", "cars", "sizes"),
    [
        ([1, 1, 1, 1], "abcd", [4]),
        ([1, 1, 2, 2], "abcd", [2, 2]),
        ([1, 4, 4, 6], "abcd", [1, 2, 1]),
    ],
)
def test_no_one_leaves_if_no_one_is_seen_twice(days, cars, sizes):
    found = mf.read_table(SMALL[:4].assign(day=days, car=list(cars)), **ROLES)
    assert (found.next_states, found.states.sizes.tolist()) == (None, sizes)
    assert found.rewards.tolist() == [1, 2, 3, 4]


def test_a_last_step_whose_outcomes_are_not_yet_known_is_left_out():
    table = SMALL.assign(car=range(7)).drop(index=4)
    found = mf.read_table(table, **ROLES)
    assert (found.next_states, found.rewards.tolist()) == (None, [1, 2, 3, 4])
    assert "No decision from 1 step: the last" in str(found.report)
    with pytest.raises(mf.InputError, match="day 2, agent '4' lacks its action or reward"):
        mf.read_table(SMALL.assign(car=range(7)), **ROLES)


def test_the_end_of_the_log_is_not_taken_for_leaving():
    table = roads.table(5, 40)
    found = mf.read_table(table, **ROLES)
    assert found.read(slice(0, 200)).stays.all()
    with pytest.warns(mf.DataWarning, match="15 of 40 agents have no row at the last step, day 5"):
        mf.read_table(table[:-15], **ROLES)


def test_an_agent_that_is_spelled_in_two_ways_gets_a_warning():
    with pytest.warns(mf.DataWarning, match="both 'Ann' and 'ann'"):
        mf.read_table(SMALL.replace("bo", "Ann"), **ROLES)


@pytest.mark.parametrize("memory", ["auto", "200kB"])
def test_a_shuffled_file_gives_the_arrays(tmp_path, memory):
    roads.table(30, 200).sample(frac=1, random_state=0).to_csv(
        tmp_path / "log.csv", sep=";", decimal=","
    )
    found, log = mf.read_table(tmp_path / "log.csv", **ROLES, memory=memory), roads.arrays(31, 200)
    order, expected = found.states.values[:, 0].argsort(), log["states"][:30].argsort(axis=None)
    assert_array_equal(found.actions[order], log["actions"].ravel()[expected])
    assert_allclose(found.rewards[order], log["rewards"].ravel()[expected])
    assert_allclose(found.next_states.values[order, 0], log["next_states"].ravel()[expected])


def test_rewards_that_all_agents_share_are_those_of_the_steps():
    days = pd.DataFrame({"day": [1, 2, 3], "gain": [5, 6, None], "rain": [0, 1, 0]})
    agents = SMALL.drop(columns="gain")
    for source, steps in ((agents, days), (agents.merge(days), None)):
        found = mf.read_table(source, steps=steps, context="rain", **ROLES)
        assert (found.rewards.tolist(), found.next_states.context.tolist()) == ([5, 6], [[1], [0]])


@pytest.mark.parametrize(
    ("frame", "changes", "message"),
    [
        (SMALL, {"agent": None}, "name the agents' column in agent="),
        (SMALL, {"late": "reward"}, "leave out terminal"),
        (SMALL.replace("bo", "ann"), {}, "day 1, agent 'ann' has several rows"),
        (SMALL[:2].assign(car="ann"), {}, "day 1, agent 'ann' has several rows"),
        (SMALL.assign(p=[0.5, None, *[0.5] * 5]), {"propensity": "p"}, "'bo' lacks its propensity"),
        (SMALL.replace("bo", None), {}, "does not name the agent"),
        (SMALL.replace(4.0, np.nan), {}, "day 2, agent 'ann' lacks its action or reward"),
    ],
)
def test_a_bad_table_is_refused(frame, changes, message):
    with pytest.raises(mf.InputError, match=message):
        mf.read_table(frame, **ROLES | changes)


@pytest.mark.filterwarnings("ignore:This evaluation cannot be trusted")
def test_a_table_is_fitted_and_answered_by_agent(run):
    frame = roads.table()
    frame.to_csv("log.csv", index=False)
    roles = " ".join(f"--{role} {name}" for role, name in ROLES.items())
    run(f"fit log.csv {roles} --gamma 0 --cost fast=1 --budget 0.2 --out policy.mf")
    model, today = mf.load("policy.mf"), frame[frame.day > 118].sample(frac=1, random_state=0)
    chances, chosen = model.predict_proba(today), model.predict(today, seed=3)
    assert_allclose(chances.fast.groupby("day").mean(), 0.2, atol=0.02)
    x = today.set_index(["day", "car"]).x.reindex(chosen.index)
    assert x[chosen == "fast"].max() < 0.45
    assert model.predict(today[today.day == 120].drop(columns="day")).index.name == "car"
    unnamed = model.predict_proba(today.drop(columns="car"))
    assert unnamed.index.equals(today.index)
    assert_allclose(unnamed, chances.loc[pd.MultiIndex.from_frame(today[["day", "car"]])])
    check_answers(model, today[["x", "road"]], ["x"])

    today.to_csv("today.csv", index=False)
    run("predict policy.mf today.csv --seed 3 --out choices.csv")
    written = pd.read_csv("choices.csv", index_col=["day", "car"])
    pd.testing.assert_series_equal(written.action, chosen)
    assert_allclose(written.p_fast, chances.fast, atol=1e-4)
    roads.table(60, 90).to_csv("later.csv", index=False)
    assert not json.loads(run("evaluate policy.mf later.csv --json").out)["trusted"]
    assert "use predict or evaluate" in run("export policy.mf --out policy.pt2", 2).err


def check_answers(model, people, columns):
    """Each form of the `people` gets the answer of the (1, N, d) array."""
    array = people[columns].to_numpy(float)
    chances, chosen = model.predict_proba(array[None])[0], model.predict(array[None], seed=1)[0]
    assert np.ptp(chances[:, 0]) > 0.5
    for flat in (array, array.tolist()):
        assert_allclose(model.predict_proba(flat), chances)
        assert_array_equal(model.predict(flat, seed=1), chosen)
    expected = pd.DataFrame(chances, people.index, model.actions_)
    pd.testing.assert_frame_equal(model.predict_proba(people), expected)
    assert model.predict(people, seed=1).to_dict() == dict(zip(people.index, chosen, strict=True))
    with pytest.raises(mf.InputError, match=f"has no column '{columns[0]}'"):
        model.predict(people.drop(columns=columns[0]))
    return chances


def trial(size=1500, seed=0):
    """A letter gains x. It costs twice as much in the far zone, and only adults may get it."""
    rng = np.random.default_rng(seed)
    x, is_far, is_adult, has_letter = rng.normal(size=size), *(rng.random((3, size)) < 0.5)
    columns = {"x": x, "postage": 1 + is_far, "is_adult": is_adult, "note": "=text"}
    columns |= {"arm": np.where(has_letter, "letter", "none"), "p": 0.5}
    columns |= {"y": x * has_letter + 0.3 * rng.normal(size=size), "home": np.arange(size) // 2}
    return pd.DataFrame(columns, rng.permutation(size) + 7)


def test_a_trial_is_fitted_ranked_and_evaluated_from_the_command_line(run):
    (frame := trial()).to_csv("trial.csv", index=False)
    state = ["x", "postage", "is_adult"]
    roles = f"--state {','.join(state)} --action arm --reward y --propensity p --cluster home"
    limits = "--cost Letter=postage --total 150 --eligible letter=is_adult --leaving ignore"
    run(f"fit trial.csv {roles} {limits} --out policy.mf")
    model, people = mf.load("policy.mf"), frame.drop(columns=["arm", "y", "p", "home"])
    assert (model.costs, model.eligible) == ({"letter": "postage"}, {"letter": "is_adult"})
    chances = check_answers(model, people, state)

    people.to_csv("people.csv", index=False)
    assert_allclose(model.predict_proba("people.csv"), chances)
    run("predict policy.mf people.csv --total 60 --out choices.csv")
    written = pd.read_csv("choices.csv", index_col="row")
    chosen = people.iloc[written.index[written.action == "letter"]]
    assert 55 <= chosen.postage.sum() <= 60
    assert chosen.is_adult.all()
    assert chosen.x.min() > 0.5

    run("predict policy.mf people.csv --rank --out list.csv")
    expected = model.rank(people.reset_index(drop=True)).rename_axis("row")
    pd.testing.assert_frame_equal(pd.read_csv("list.csv", index_col="row"), expected)
    header, best, *_ = run("predict policy.mf people.csv --rank").out.splitlines()
    assert header.split(",") == ["row", *expected.columns]
    assert best.startswith(f"{expected.index[0]},letter,")
    assert "name the table's steps" in run(f"fit trial.csv {roles} --ridge 1 --out p.mf", 2).err

    (later := trial(seed=1).drop(columns="home")).to_csv("later.csv", index=False)
    assert "which held the clusters" in run("evaluate policy.mf later.csv", 2).err
    found = json.loads(run("evaluate policy.mf later.csv --cluster= --json").out)
    truth = (model.predict_proba(later).letter * later.x).mean()
    assert found["trusted"]
    assert found["low"] < truth < found["high"]
    assert found["advice"] in run("report policy.mf later.csv --cluster= --out page.html").out
    assert "letter" in Path("page.html").read_text(encoding="utf-8")


def test_a_trial_of_arrays_is_answered_for_a_frame(run):
    frame, state = trial(), ["x", "postage"]
    arrays = {"states": frame[state], "actions": frame.arm.to_numpy(str), "rewards": frame.y}
    arrays |= {"propensities": frame.p, "clusters": frame.home}
    model = mf.MeanFieldControl().fit(mf.AgentTransitions(**arrays))
    chances = check_answers(model, frame.iloc[:, ::-1], state)
    np.savez("trial.npz", **arrays)
    run("fit trial.npz --out policy.mf")
    answer = json.loads(run("predict policy.mf trial.npz --json").out)
    assert_allclose(answer["probabilities"], chances, atol=1e-6)


def test_arrays_from_the_command_line(run):
    run("simulate contagion --n 40 --agents 50 --out log.npz")
    run("fit log.npz --per-agent --gamma 0 --out policy.mf")
    data = mf.envs.make("contagion").sample(40, 50)
    expected = mf.MeanFieldControl(0).fit(data).predict(data.states, seed=1)
    printed = np.loadtxt(run("predict policy.mf log.npz --seed 1").out.split(), delimiter=",")
    assert_array_equal(printed.T, [*np.indices((40, 50)).reshape(2, -1), expected])
    assert (
        "not for per-agent" in run("fit log.npz --per-agent --gamma 0 --ridge 1 --out p.mf", 2).err
    )
