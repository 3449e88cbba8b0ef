"""Which rows of a table become transitions."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from tests.sample_table import as_arrays, assert_same, frame, read, steps_of

TABLE = frame()
EXPECTED = as_arrays(TABLE)
AGENTS, STEPS = TABLE[["run", "t", "x", "y"]], steps_of(TABLE)[["run", "t", "act", "gain"]]


def line(t, **columns):
    """One agent, whose x and reward are its row's number."""
    rows = np.arange(len(t))
    return pd.DataFrame({"run": 0, "t": t, "x": rows, "y": 0, "act": "a", "gain": rows} | columns)


def pairs(data):
    return list(zip(data.states.values[:, 0], data.next_states.values[:, 0], strict=True))


def test_a_second_table(tmp_path):
    STEPS.dropna()[::-1].to_csv(tmp_path / "steps.csv", sep=";", decimal=",")
    for steps in (STEPS, tmp_path / "steps.csv"):
        assert_same(read(AGENTS, steps=steps), EXPECTED)
    with pytest.raises(mf.InputError, match="steps has no row for run 0, t 2"):
        read(AGENTS, steps=STEPS.drop(2))
    with pytest.raises(mf.InputError, match="shares no step"):
        read(AGENTS, steps=STEPS.assign(run=STEPS.run + 10))
    with pytest.raises(mf.InputError, match=r"steps, row 24 .*'gain'.*one reward"):
        read(AGENTS, steps=pd.concat([STEPS, STEPS[:1].assign(gain=9)]))


@pytest.mark.parametrize("late", [["gain"], ["act"], ["action", "reward"]])
def test_late_columns(late):
    moved = [{"action": "act", "reward": "gain"}.get(name, name) for name in late]
    steps = STEPS.assign(**STEPS.groupby("run")[moved].shift())
    assert_same(read(AGENTS, steps=steps, late=late), EXPECTED)
    assert_same(read(AGENTS.merge(steps), late=late), EXPECTED)
    with pytest.raises(mf.InputError, match="late="):
        read(AGENTS, steps=steps)


@pytest.mark.parametrize("late", [(), "gain"])
def test_a_gap_is_never_bridged(late):
    with pytest.warns(mf.DataWarning, match="1 of 5 steps are followed by a gap.*run 0, t 1"):
        data = read(line([0, 1, 3, 4, 5]), late=late)
    assert pairs(data) == [(0, 1), (2, 3), (3, 4)]
    assert data.rewards.tolist() == ([1, 3, 4] if late else [0, 2, 3])
    assert not data.terminals.any()
    assert data._steps.episode.tolist() == [0, 0, 0]
    assert data.report.left_out == {"the last of its episode": 1, "followed by a gap": 1}
    assert "Made 3 transitions from 5 rows" in str(data.report)


def test_episodes_stay_apart():
    table = line([0, 1, 2, 3, 0, 1], run=["b", "b", "a", "a", "a", "a"], y=[0, 0, 0, 0, 1, 1])
    assert pairs(read(table, episode=["run", "y"])) == [(2, 3), (4, 5), (0, 1)]
    with pytest.raises(mf.InputError, match="no two consecutive steps"):
        read(table, episode="x")


@pytest.mark.parametrize(
    ("columns", "late", "expected"),
    [
        ({"done": [0, 0, 0]}, (), [False, False]),
        ({"done": [0, 0, 1]}, (), [False, False, True]),
        ({"done": ["no", "yes", "no"]}, (), [False, True]),
        ({"done": [0, 0, 1], "act": ["a", "a", None], "gain": [1, 1, 0]}, (), [False, True]),
        ({"done": [0, 0, 1], "gain": [1, 1, None]}, (), [False, True]),
        ({"done": [False, False, True]}, "done", [False, True]),
        ({"done": [False, False, True]}, "gain", [False, True]),
        ({"done": [False, True, False]}, "done", [True]),
    ],
)
def test_terminal_flags(columns, late, expected):
    assert (
        read(line([0, 1, 2], **columns), terminal="done", late=late).terminals.tolist() == expected
    )


def test_a_population_that_dies_out():
    steps = line([0, 1, 2], done=[0, 0, 1], act=["a", "a", None], gain=[1, 2, None])
    data = read(line([0, 1])[AGENTS.columns], steps=steps, terminal="done")
    assert (data.rewards.tolist(), data.terminals.tolist()) == ([1, 2], [False, True])


TIMES = pd.Timestamp("2024-03-12 23:30") + pd.to_timedelta([0, 15, 30, 60, 75], "min")


@pytest.mark.parametrize(
    ("steps", "every"),
    [
        (TIMES, None),
        (TIMES, "15min"),
        (TIMES, pd.Timedelta(minutes=15)),
        (TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo"), None),
        (TIMES + pd.to_timedelta([0, 2, -3, 1, 0], "s"), None),
        (TIMES.strftime("%Y-%m-%dT%H:%M:%S+01:00"), None),
        (TIMES.strftime("%d/%m/%Y %H:%M"), None),
        (TIMES.strftime("%m/%d/%y %I:%M %p"), None),
        (TIMES.strftime("%d.%m.%Y %H:%M"), None),
        (TIMES - TIMES[0], "15 minutes"),
        ((TIMES - TIMES[0] + pd.Timedelta("23.5h")).astype(str), None),
        ((TIMES + pd.Timedelta("12h")).strftime("%I:%M %p"), None),
        (["14/01/24", "15/01/24", "16/01/24", "18/01/24", "19/01/24"], None),
        (TIMES.strftime("%d-%b-%y %H:%M"), None),
        (TIMES.strftime("%H:%M %A, %d %B %Y"), None),
        (TIMES.strftime("%B %dth, %Y at %I:%M %p"), None),
        (TIMES.strftime("%Y%m%dT%H%M%SZ"), None),
        ([f"01-{month}-24" for month in ("Jan", "Feb", "Mar", "May", "Jun")], None),
        (["2023Q3", "2023Q4", "2024Q1", "2024Q3", "2024Q4"], None),
        (pd.to_datetime(["2024-01", "2024-02", "2024-03", "2024-05", "2024-06"]), None),
        (
            pd.PeriodIndex(["2023-01", "2023-02", "2023-03", "2023-05", "2023-06"], freq="M"),
            "1 month",
        ),
        (pd.date_range("2024-03-30", periods=6, tz="Europe/Berlin").delete(3), "1D"),
        ([0.1, 0.2, 0.1 + 0.2, 0.5, 0.6], None),
        ([0, 5, 10, 20, 25], 5),
    ],
)
def test_times(steps, every):
    with pytest.warns(mf.DataWarning, match="1 of 5 steps are followed by a gap"):
        assert pairs(read(line(steps)[::-1], every=every)) == [(0, 1), (1, 2), (3, 4)]


def test_times_match_between_formats(tmp_path):
    table = line(TIMES + pd.Timedelta("100ms"))
    table.to_csv(tmp_path / "steps.csv")
    with pytest.warns(mf.DataWarning, match="1 of 5 steps are followed by a gap"):
        assert len(read(table[AGENTS.columns], steps=tmp_path / "steps.csv")) == 3


@pytest.mark.parametrize(
    ("steps", "every", "message"),
    [
        (["01/02/2024", "02/02/2024"], None, "ambiguous.*day or the month"),
        (["13/02/2024", "02/14/2024"], None, "row 1 .*is not a step"),
        (["2024-01-01", "2024-01-32"], None, "row 1 .*is not a step"),
        (["2024-01-01 10:00", "2024-01-01 11:00Z"], None, "with a zone"),
        (TIMES.strftime("%H:%M"), None, "runs over midnight"),
        (TIMES.time, None, "runs over midnight"),
        (TIMES.strftime("%a %H:%M"), None, "is not a step"),
        (["12/30", "12/31", "01/01"], None, "may run over New Year"),
        (["1-13", "2-1"], None, "is not a step"),
        (["2024-01-01", "now"], None, "'now' is not a step"),
        ([f"{hour % 24}:00" for hour in range(12, 36)], None, "runs over midnight"),
        ([f"24-01-{day}" for day in range(14, 29)], None, "year may come first or last"),
        ([f"24-Jan-{day}" for day in range(14, 29)], None, "year may come first or last"),
        ([0, 0.5, 3, 7, 12], None, "unevenly spaced.*every="),
        (TIMES, "1h", "closer than one step"),
        (TIMES, 15, "give a duration"),
        ([0, 1], "15min", "give a number"),
        ([0, 1], "often", "every is 'often'"),
    ],
)
def test_unclear_times(steps, every, message):
    with pytest.raises(mf.InputError, match=message):
        read(line(steps), every=every)


def test_times_of_day_within_dated_episodes():
    assert len(read(line([f"{hour}:00" for hour in range(24)], run="2024-03-01"))) == 23


def test_steps_that_all_episodes_share():
    weather = pd.DataFrame({"t": np.arange(9, -1, -0.5), "sun": np.arange(18, -2, -1)})
    data = read(TABLE, steps=weather, context="sun")
    assert data.states.context[:, 0].tolist() == [0, 2, 4, 6, 8] * 4
    assert "episodes share its rows" in str(data.report)
    with pytest.raises(mf.InputError, match="no column 'run', but has 'run_id'"):
        read(TABLE, steps=weather.assign(run_id=0), context="sun")
    with pytest.raises(mf.InputError, match=r"'sun': 0.01 differs from 0.02 in the same step"):
        read(TABLE, steps=pd.DataFrame({"t": 0, "sun": [0.02, 0.01]}), context="sun")
    ends = line([0, 1, 2], done=[0, 0, 1], act=["a", "a", None], gain=[1, 2, None])
    agents = line([0, 1, 0, 1], run=[0, 0, 1, 1])[AGENTS.columns]
    data = read(agents, steps=ends.drop(columns="run"), terminal="done")
    assert data.terminals.tolist() == [False, True] * 2


MESA = line(range(6)).assign(AgentID=1)[["t", "AgentID", "x", "y"]]
REPORTED = pd.DataFrame({"act": "a", "gain": np.arange(6) ** 2, "alive": np.arange(6, 0, -1)})


@pytest.mark.parametrize("name", ["ts", "tick", "zeit"])
def test_rows_are_paired_by_order_unless_a_column_says_otherwise(name):
    steps = REPORTED.assign(**{name: range(6)})
    data = read(MESA, steps=steps, episode=None)
    assert data.rewards.tolist() == [0, 1, 4, 9, 16]
    assert "paired by order" in str(data.report)
    order = [3, 0, 5, 1, 4, 2] if name == "zeit" else [5, 4, 3, 2, 1, 0]
    with pytest.raises(mf.InputError, match=f"column '{name}' counts them otherwise"):
        read(
            MESA, steps=steps.iloc[order].reset_index(drop=True).drop(columns="alive"), episode=None
        )


def test_mesa_runs_are_paired_one_by_one():
    agents = pd.concat({"b": MESA[:3], "a": MESA}, names=["run"])
    dying = REPORTED.assign(gain=REPORTED.gain + 100, done=np.arange(6) >= 3)
    steps = pd.concat({"b": dying, "a": REPORTED.assign(done=False)}, names=["run"])
    data = read(agents, steps=steps, terminal="done")
    assert data.rewards.tolist() == [0, 1, 4, 9, 16, 100, 101, 104]
    with pytest.raises(mf.InputError, match="6 rows do not pair off with the agents' 0 steps"):
        read(agents.loc[["a"]], steps=steps, terminal="done")


@pytest.mark.parametrize(("late", "rewards"), [((), [0, 1, 4]), (["act", "gain"], [1, 4, 9])])
def test_mesa_agents_that_die_out(late, rewards):
    steps = REPORTED.assign(done=np.arange(6) >= 3)
    data = read(MESA[:3], steps=steps, episode=None, terminal="done", late=late)
    assert (data.rewards.tolist(), data.terminals.tolist()) == (rewards, [False, False, True])
    for start, stop, terminal in ((0, 3, None), (1, 4, "done"), (2, 5, "done"), (0, 2, "done")):
        with pytest.raises(mf.InputError, match="do not pair off"):
            read(MESA[start:stop], steps=steps, episode=None, terminal=terminal)


@pytest.mark.parametrize("labels", [[2, 10], [-0.5, 1.5], [False, True], ["none", "some"]])
def test_labels_keep_their_type(labels, tmp_path):
    table = line([0, 1, 2], act=[*labels, None])
    table.to_csv(tmp_path / "log.csv")
    for source in (table, tmp_path / "log.csv"):
        found = read(source).actions.tolist()
        assert (found, type(found[0])) == (labels, type(labels[0]))


def test_a_stray_word_among_numbered_actions(tmp_path):
    line(range(50), act=[0, 1] * 20 + ["l"] + [0] * 9).to_csv(tmp_path / "log.csv")
    with pytest.raises(mf.InputError, match="row 42, column 'act': 'l' is not a number"):
        read(tmp_path / "log.csv")
    assert set(read(tmp_path / "log.csv", categorical="act").actions) == {"0", "1", "l"}


def test_rewards_of_single_agents_are_averaged():
    table = line([0, 0, 0, 1], gain=[1, 4, None, 0], w=[2, 1, 1, 1])
    with pytest.warns(mf.DataWarning, match="their mean"):
        assert read(table, weight="w").rewards.tolist() == [2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": []}, "state is empty"),
        ({"late": "x"}, "late names 'x'"),
        ({"categorical": "z"}, "categorical names 'z'"),
        ({"context": "x"}, "context belongs to the step"),
        ({"weight": "x"}, "is no weight"),
        ({"terminal": "t"}, "is no flag"),
        ({"decimal": ";"}, "decimal"),
        ({"episode": None}, "episode="),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(mf.InputError, match=message):
        read(TABLE, **changes)
