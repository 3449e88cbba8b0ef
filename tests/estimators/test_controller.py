"""Acting step by step, against the filter and Q applied by hand."""

import warnings
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from tests import alarms, sample_table, samples
from tests import remembering as fits
from tests.fqi import test_levers as levers
from tests.remembering import with_memory

STEPS = samples.gaussians(4 * 12, 20, seed=5).reshape(4, 12, 20, 2)
FRAME = sample_table.frame()


@pytest.fixture(scope="module")
def remembering():
    return fits.of_arrays()


def fit_table(frame, **roles):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Too few agents|Barely logged", mf.DataWarning)
        return with_memory(sample_table.fit(sample_table.read(frame, **roles)))


@pytest.fixture(scope="module")
def of_table():
    return fits.of_table()


def by_hand(model, steps, taken):
    """Q at the last step. `taken` has the numbers of the actions at the earlier ones."""
    policy, memory = model.fitted_, model.fitted_.memory
    beliefs = torch.zeros(steps.shape[1], memory.filter.width, dtype=torch.float64)
    for agents, done in zip(steps, [np.full(len(beliefs), -1), *taken], strict=True):
        seen, sizes = policy.observed([mf.Populations(agents)], "auto")
        beliefs = memory.filter(beliefs, seen, sizes, torch.as_tensor(done))
    return memory.values(beliefs).numpy()


def gaps(q):
    return np.diff(np.sort(q)[:, -2:])[:, 0]


def test_without_a_memory_it_decides_as_the_model_does(model, tmp_path):
    controller = model.controller()
    for agents in STEPS[:2]:
        assert_array_equal(controller.step(agents), model.predict(agents))
    controller.save(tmp_path / "controller.mf")
    found = mf.load(tmp_path / "controller.mf").decide(5 * STEPS[2], fallback=1)
    np.testing.assert_equal(vars(found), vars(model.decide(5 * STEPS[2], fallback=1)))


def test_it_remembers_its_advice_or_what_was_taken(remembering):
    controller = remembering.controller()
    first = controller.step(STEPS[0], allowed=[[0, 1, 1]] * 12)
    assert_array_equal(first, 1 + by_hand(remembering, STEPS[:1], [])[:, 1:].argmax(1))
    second = controller.step(STEPS[1])
    assert_array_equal(second, by_hand(remembering, STEPS[:2], [first]).argmax(1))
    found = controller.decide(STEPS[2], taken=[2, None, 0] * 4)
    q = by_hand(remembering, STEPS[:3], [first, [2, -1, 0] * 4])
    assert_array_equal(found.action, q.argmax(1))
    assert_allclose(found.margin, gaps(q), atol=1e-6)
    assert not np.allclose(found.uncertainty, remembering.decide(STEPS[2]).uncertainty)


def test_a_fallback_counts_as_taken(remembering):
    controller, steps = remembering.controller(), np.stack([STEPS[0] + 4, STEPS[1]])
    first = controller.decide(steps[0], fallback=2)
    assert first.flagged.all()
    q = by_hand(remembering, steps, [[2] * 12])
    assert_allclose(controller.decide(steps[1]).margin, gaps(q), atol=1e-6)


@pytest.mark.parametrize("chosen", [[0, 3], np.isin(range(12), [0, 3]), 3, []])
def test_single_episodes_begin_anew(remembering, chosen):
    controller = remembering.controller()
    controller.step(STEPS[0])
    controller.reset(chosen)
    expected = by_hand(remembering, STEPS[:2], [[1] * 12])
    expected[chosen] = by_hand(remembering, STEPS[1:2], [])[chosen]
    assert_allclose(controller.decide(STEPS[1], taken=[1] * 12).margin, gaps(expected), atol=1e-6)
    controller.reset()
    assert len(controller.step(STEPS[0, :5])) == 5


def test_bad_input_changes_nothing(remembering):
    controller = remembering.controller()
    first = controller.step(STEPS[0])
    for changes, message in [
        ({"populations": STEPS[1, :5]}, "5 populations, but 12 episodes"),
        ({"populations": STEPS[1] * np.nan}, "NaN"),
        ({"context": np.ones(12)}, "context has 1 columns"),
        ({"allowed": np.zeros((12, 3))}, "forbids every action"),
        ({"taken": [0, 1]}, "taken has 2 actions"),
        ({"taken": [0] * 11 + ["up"]}, r"taken\[11\] is 'up'; give one of \[0, 1, 2\]"),
        ({"steps_left": 2}, "no deadline"),
        ({"fallback": 7}, "fallback is 7"),
    ]:
        with pytest.raises(mf.InputError, match=message):
            controller.decide(**{"populations": STEPS[1]} | changes)
    for chosen in (12, [True], "north", 0.5):
        with pytest.raises(mf.InputError, match="give numbers from 0 to 11"):
            controller.reset(chosen)
    q = by_hand(remembering, STEPS[:2], [first])
    assert_allclose(controller.decide(STEPS[1]).margin, gaps(q), atol=1e-6)
    with pytest.raises(mf.InputError, match="not fitted"):
        mf.MFFQI().controller()


def test_it_is_saved_between_steps(of_table, tmp_path):
    running = copy(of_table).set_params(device="auto").controller()  # Where a loaded one runs.
    running.save(path := tmp_path / "controller.mf")
    for _, rows in FRAME[FRAME.t < 3].groupby("t"):
        loaded = mf.load(path)
        np.testing.assert_equal(vars(loaded.decide(rows)), vars(running.decide(rows)))
        loaded.save(path)
    with pytest.raises(mf.InputError, match="episode '0' is no later than the last"):
        mf.load(path).step(rows)


def test_a_table_names_its_episodes(of_table):
    controller, each = of_table.controller(), [of_table.controller() for _ in range(4)]
    for t, runs in enumerate([[0, 1, 2], [1, 2, 3], [3]]):
        rows = FRAME[(FRAME.t == t) & FRAME.run.isin(runs)]
        expected = [each[k].decide(rows[rows.run == k]).margin[0] for k in runs]
        assert_allclose(controller.decide(rows).margin, expected, atol=1e-6)
    with pytest.raises(mf.InputError, match="several steps of one episode"):
        controller.step(FRAME[FRAME.t > 3])


def test_a_misspelt_episode_is_noticed(of_table):
    table, controller = FRAME[(FRAME.run == 0) & (FRAME.t < 3)], of_table.controller()
    table = table.assign(run=np.where(table.t == 2, "North", "north"))
    controller.step(table[table.t == 1])
    for call, rows in ((of_table.predict, table), (controller.step, table[table.t == 2])):
        with pytest.warns(mf.DataWarning, match="both 'North' and 'north'"):
            call(rows)


def test_a_table_is_a_history(of_table):
    controller, steps = of_table.controller(), sample_table.steps_of(FRAME)
    found, alone = of_table.decide(FRAME), of_table.decide(sample_table.populations(FRAME))
    assert_allclose(found.margin[steps.t == 0], alone.margin[steps.t == 0])
    for t, rows in FRAME.groupby("t"):
        expected = controller.decide(rows, taken=steps.act[steps.t == t - 1] if t else None)
        for name in ("margin", "uncertainty") if t else ():
            assert_allclose(vars(found)[name][steps.t == t], vars(expected)[name], atol=1e-6)
    q = of_table.q_values(FRAME.sample(frac=1, random_state=0))
    assert_allclose(gaps(q), found.margin, atol=1e-5)
    assert_array_equal(of_table.predict(FRAME), found.action)
    assert_allclose(of_table.q_values([rows for _, rows in FRAME.groupby("run")]), q, atol=1e-5)
    apart = of_table.q_values(FRAME[["run", "t", "x", "y"]], steps[["run", "t", "act"]])
    assert_allclose(apart, q, atol=1e-5)


def test_a_history_with_parts_missing(of_table):
    run = FRAME[FRAME.run == 0]
    after_gap = of_table.q_values(run[run.t != 2])[2:]
    assert_allclose(after_gap, of_table.q_values(run[run.t > 2]), atol=1e-6)
    with pytest.warns(mf.DataWarning, match="no column 'act'"):
        alone = of_table.q_values(run.drop(columns="act"))
    assert_allclose(alone, of_table.q_values(sample_table.populations(run)), atol=1e-6)
    controller = of_table.controller()
    controller.step(run[run.t == 0])
    unknown = controller.decide(run[run.t == 1], taken=pd.Series([None], dtype="string")).margin
    for action in (None, "cool"):
        with pytest.warns(mf.DataWarning, match="in 1 earlier steps, such as run 0, t 0"):
            found = of_table.decide(run[run.t < 2].assign(act=action))
        assert_allclose(found.margin[1:], unknown, atol=1e-6)


def test_an_ending_or_a_skipped_week_ends_a_history():
    frame = FRAME.assign(t=pd.Timestamp("2024-03-01") + FRAME.t * pd.Timedelta("7D"), over=False)
    model = fit_table(frame, terminal="over")
    first, second, third = (frame[(FRAME.run == 0) & (FRAME.t == t)] for t in range(3))
    for before, rows in ((first, third), (first.assign(over=True), second)):
        assert_allclose(model.q_values(pd.concat([before, rows]))[1:], model.q_values(rows), 1e-5)
    with pytest.raises(mf.InputError, match=r"closer than one step of 7 d.*leave out column 'act'"):
        model.predict(pd.concat([first, second.assign(t=pd.Timestamp("2024-03-02"))]))
    with pytest.raises(mf.InputError, match="'t' held dates or times in the log"):
        model.predict(FRAME)
    controller = model.controller()
    controller.step(first)
    with pytest.warns(mf.DataWarning, match="episode '0' were skipped"):
        assert controller.decide(third).margin == model.controller().decide(third).margin


def margins(controller, frame):
    return np.stack([controller.decide(rows).margin for _, rows in frame.groupby("t")], 1)


@pytest.mark.parametrize("late", [[], ["action"]])
def test_it_reads_the_actions_and_flags_as_predict_does(late):
    frame = FRAME.assign(act=FRAME.act.fillna("idle"), over=False)
    model = fit_table(frame, terminal="over", late=late)
    frame = frame.assign(over=(frame.run == 1) & (frame.t == 2))
    found, expected = margins(model.controller(), frame), model.decide(frame).margin.reshape(4, 6)
    expected[1, 3] = model.controller().decide(frame[frame.t == 3]).margin[1]
    assert_allclose(found[:, 1:], expected[:, 1:], atol=1e-6)
    start = frame[frame.t < 2].assign(act="cool")
    with pytest.warns(mf.DataWarning, match="action of episode '0' is missing or unlike"):
        found = margins(model.controller(), start)
    with pytest.warns(mf.DataWarning, match="unlike any fitted"):
        assert_allclose(found[:, 1], model.decide(start).margin[1::2], atol=1e-6)
    # `taken` overrules the table, and without either the advice was followed.
    told, untold = model.controller(), model.controller()
    advice = told.step(frame[frame.t == 0])
    found = margins(untold, start.drop(columns="act"))[:, 1]
    assert_allclose(told.decide(frame[frame.t == 1], taken=advice).margin, found, atol=1e-6)


@pytest.mark.parametrize("names", [[*"abcd"], [0, 1, 2, 3]])
def test_taken_is_matched_by_name(of_table, names):
    frame, done = FRAME.assign(run=np.take(names, FRAME.run)), ["heat", "heat", None, "idle"]

    def second(taken, order=names):
        controller = of_table.controller()
        controller.step([frame[(frame.t == 0) & (frame.run == name)] for name in order])
        return controller.decide(frame[frame.t == 1], taken=taken).margin

    expected, named = second(done), pd.Series(done, names)[::-1]
    assert not np.allclose(second(done[::-1]), expected)
    for taken in (named, named.to_frame(), {**named, "new": "cool"}, pd.Series(done, [9, 7, 5, 3])):
        assert_array_equal(second(taken), expected)
    for taken, count in (
        (named[1:].to_dict(), 0),
        (named.iloc[[0, 0, 1, 2, 3]].rename_axis("run"), 2),
    ):
        with pytest.raises(mf.InputError, match=f"{count} entries for episode '{names[3]}'"):
            second(taken)
    if names[0] == 0:
        with pytest.raises(mf.InputError, match="row numbers or episodes"):
            second(pd.Series(done), names[::-1])


@alarms.few_agents
@alarms.rare_actions
@alarms.skipped_steps
def test_a_deadline_counts_skipped_steps_and_begins_anew_after_an_ending():
    frame = FRAME.assign(t=pd.Timestamp("2024-03-01") + FRAME.t * pd.Timedelta("7D"), over=False)
    data = sample_table.read(frame, terminal="over")
    plain = mf.MFFQI(1, horizon=5, **samples.FIXED).fit(data)
    weeks = [rows for _, rows in frame.groupby("t")]
    for model in (plain, with_memory(plain)):
        for is_over, left in ((False, 2), (True, 5)):
            controller = model.controller()
            controller.step(weeks[0].assign(over=is_over))
            expected = model.controller().decide(weeks[3], steps_left=left)
            assert_allclose(controller.decide(weeks[3]).margin, expected.margin)
        controller.reset()
        controller.step(weeks[0])
        with pytest.raises(mf.InputError, match="reached its deadline"):
            controller.step(weeks[5])


def test_the_command_line_reads_the_history(of_table, run):
    of_table.save("policy.mf")
    FRAME.assign(act=FRAME.act.str.upper()).to_csv("weeks.csv", sep=";", decimal=",", index=False)
    run("predict policy.mf weeks.csv --out advice.npz")
    assert_allclose(np.load("advice.npz")["q_values"], of_table.q_values(FRAME), atol=1e-5)


def test_levers_masks_and_a_deadline():
    frame, names = levers.table(), ["dial", "switch"]
    roles = {"step": "t", "state": "x", "reward": "gain", "action": names, "late": "action"}
    data = mf.read_table(frame, **roles, allowed={"switch=1": "may"}, allowed_binds="policy")
    model = with_memory(mf.MFFQI(1, horizon=3, **samples.FIXED).fit(data))
    expected = model.decide(frame[frame.t < 3], steps_left=[3, 2, 1])
    controller = model.controller()
    assert controller.step(frame[frame.t == 0]).shape == (1, 2)
    for taken, message in [([[99, 0]], "logged values"), ([1, 0], "a number for each")]:
        with pytest.raises(mf.InputError, match=message):
            controller.step(frame[frame.t == 1], taken=taken)
    for t in (1, 2):
        rows = frame[frame.t == t]
        found = controller.decide(rows, taken=rows[names[::-1]][:1])
        assert_array_equal(found.action[0], expected.action[t])
        assert_allclose(found.margin[0], expected.margin[t], atol=1e-6)
    assert expected.action[1, 1] == 0
    with pytest.raises(mf.InputError, match="reached its deadline"):
        controller.step(frame[frame.t == 3])
    controller.step(frame[frame.t == 3], taken=[None], steps_left=2)
    controller.step(frame[frame.t == 4])


def test_simulators_use_a_fresh_controller():
    env = mf.envs.make("heating", gamma=0.5, agents=30, length=4)
    model = with_memory(mf.MFFQI(0.5, **samples.FIXED).fit(env.sample(90, 30)))
    runs = {"episodes": 16, "agents": 30}
    expected = env.value(model.controller().step, **runs)
    assert env.value(model, **runs) == expected != env.value(model.predict, **runs)
    assert_allclose(mf.evaluate(model, env, episodes=16).value, expected)
    log, controller = mf.collect(env, model, episodes=8), model.controller()
    for step in range(4):
        assert_array_equal(log.actions[step::4], controller.step(log.states[step::4]))
    assert (log.actions != model.predict(log.states)).any()
