"""What spreadsheets, meters and data lakes add to a table is left out or refused, never learned."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import as_populations
from mf_scale.tables.sets import read_sets
from tests import alarms
from tests.sample_table import as_arrays, assert_same, fit, frame, read, steps_of

pytestmark = [alarms.no_signal, alarms.rare_actions, alarms.empty_rows]

TABLE = frame()
EXPECTED, CLEAN = as_arrays(TABLE), TABLE.to_csv(index=False)
AGENTS = ["run", "t", "x", "y"]


def at(table, seconds=0):
    """The table with its steps a quarter of an hour apart."""
    return table.assign(
        t=pd.Timestamp("2024-03-01") + pd.to_timedelta(900 * table.t + seconds, "s")
    )


def crowd(seed=0, steps=12, agents=8):
    rng, rows = np.random.default_rng(seed), steps * agents
    t, who = np.divmod(np.arange(rows), agents)
    table = pd.DataFrame({"run": "north", "t": t, "who": [f"m{k}" for k in who]})
    return table.assign(x=rng.gamma(2, size=rows), y=rng.normal(size=rows), act=t % 2, gain=t % 3)


def sets_of(table, are_labels=False):
    return read_sets(table, "bag", "gain", None, are_labels, "auto")


BAGS = crowd().assign(bag=lambda table: "b" + table.t.astype(str))[["bag", "x", "y", "gain"]]


@pytest.fixture(scope="module")
def model():
    with pytest.warns(mf.DataWarning):
        return fit(read(at(TABLE)))


@pytest.mark.parametrize(
    ("sign", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
def test_folders_that_keep_deleted_rows_are_refused(tmp_path, sign, kind):
    TABLE.to_parquet(tmp_path / "lake" / "data", partition_cols=["run"])
    assert_same(read(tmp_path), EXPECTED)
    (path := tmp_path / "lake" / sign).parent.mkdir()
    path.touch()
    for folder in ("", "lake", "lake/data/run=1"):
        with pytest.raises(mf.InputError, match=kind):
            read(tmp_path / folder)


@pytest.mark.parametrize(("low", "high"), [(0, 4), (-2, 3), (2, 3), (0, 40)])
def test_meters_that_report_seconds_apart(model, low, high):
    delays = np.random.default_rng(0).integers(low, high, len(TABLE))
    late, steps = at(TABLE, delays), at(steps_of(TABLE)).drop(columns=["x", "y"])
    assert_same(read(late, every="15min"), EXPECTED)
    assert_same(read(late[AGENTS], steps=steps, every="15min"), EXPECTED)
    assert_same(read(TABLE.assign(t=900 * TABLE.t + delays), every=900), EXPECTED)
    assert_allclose(model.q_values(late), model.q_values(at(TABLE)), atol=1e-6)


@pytest.mark.parametrize("spread", [2, 4, 30, 200])
@pytest.mark.parametrize("agent", [None, "who"])
def test_bursts_of_readings_need_every(spread, agent):
    table = crowd(agents=200)
    delays = np.random.default_rng(0).integers(spread, size=len(table))
    for late in (at(table, delays), table.assign(t=900 * table.t + delays)):
        with pytest.raises(mf.InputError, match="say with every="):
            read(late, agent=agent)


@pytest.mark.filterwarnings("ignore:.*followed by a gap")
@pytest.mark.parametrize(("length", "period"), [(5, 7), (8, 24), (20, 3600)])
def test_sessions_are_no_bursts(length, period):
    table = crowd(steps=4 * length, agents=2)
    table["t"] = table.t % length + table.t // length * period
    assert len(read(table)) == 4 * (length - 1)


@pytest.mark.parametrize("filled", [{}, {"act": 0, "gain": 2}])
@pytest.mark.parametrize("options", [{}, {"every": "15min"}, {"agent": "who"}])
def test_an_empty_reading_at_an_odd_time(options, filled):
    stray = at(pd.DataFrame([{"run": "north", "t": 2, "who": "m1"} | filled]), 447)
    data = read(pd.concat([at(crowd()), stray]), **options)
    assert_allclose(data.next_states.values, crowd()[["x", "y"]][8:])
    with pytest.raises(mf.InputError, match="every="):
        read(pd.concat([at(crowd()), stray.assign(gain=7)]), **options)


@pytest.mark.parametrize(
    ("form", "frequency", "every"),
    [
        ("%Y%m%d", "D", "1 day"),
        ("%Y%m", "MS", "1 month"),
        ("%Y", "YS", "1 year"),
        ("%Y%m%d%H", "12h", "12h"),
        ("%Y%m%d%H%M%S", "8h", "8h"),
        ("%G-W%V", "W-MON", None),
        ("%GW%V", "W-MON", "1 week"),
        ("%G-W%V-%u", "D", None),
    ],
)
def test_dates_as_digits_and_weeks(tmp_path, form, frequency, every):
    times = pd.date_range(
        end="2021-01-18" if "W" in frequency else "2021-01-01", periods=6, freq=frequency
    )
    table = TABLE.assign(t=times.strftime(form)[TABLE.t])
    table.to_csv(path := tmp_path / "log.csv", index=False)
    steps = steps_of(TABLE.assign(t=times[TABLE.t])).drop(columns=["x", "y"])
    for source in (table, path, pd.read_csv(path)):
        assert_same(read(source, every=every), EXPECTED)
        assert_same(read(source, every=every, steps=steps), EXPECTED)


@pytest.mark.parametrize("steps", [[20210227, 20210228, 20210229], ["2021-W52", "2021-W53"]])
def test_impossible_dates_are_refused(steps):
    with pytest.raises(mf.InputError, match=f"{steps[-1]}'? is no"):
        read(TABLE[: len(steps)].assign(t=steps), every="1 day")


@pytest.mark.parametrize("title", ["", "\ufeff", "Run log,,,,,\n\n"])
def test_a_header_that_repeats(tmp_path, title):
    text = "".join(title + rows.to_csv(index=False) for _, rows in TABLE.groupby(["run", "t"]))
    (path := tmp_path / "log.csv").write_text(text, "utf-8")
    assert_same(read(path), EXPECTED)
    path.write_text(text + "3,5,high,0,,\n", "utf-8")
    with pytest.raises(mf.InputError, match=f"row {text.count(chr(10)) + 1}, column 'x'"):
        read(path)


def test_a_row_may_spell_the_header(tmp_path):
    (path := tmp_path / "sets.csv").write_text("bag,gain,ill\nbox,loss,well\nbag,gain,ill\n")
    assert sets_of(path, are_labels=True).y.tolist() == ["gain", "loss"]


@pytest.mark.parametrize(
    "end",
    [
        "3,5,0.1",
        "3",
        "A note\n3,5,1,1,,\n",
        "Source: the grid, 2024\n* provisional\n",
        'Notes,,,,,\n"1. Loads, in kW",,,,,\n',
        "-----\n(84 rows affected)\n",
    ],
)
def test_a_note_or_a_broken_row_is_named(tmp_path, end):
    (path := tmp_path / "log.csv").write_text(CLEAN + end)
    with pytest.raises(mf.InputError, match=rf"row {len(TABLE) + 2}\b.*remove"):
        read(path)


@pytest.mark.parametrize(
    ("name", "how"),
    [("Total", "sum"), ("Gesamt", "sum"), ("AVERAGE:", "mean"), ("b3 Total", "max")],
)
def test_a_total_is_no_set(name, how):
    total = BAGS[["x", "y", "gain"]].agg([how]).round(2).assign(bag=name)
    with pytest.raises(mf.InputError, match=f"'{name}' .*total"):
        sets_of(pd.concat([total, BAGS]))


def test_a_set_may_be_called_total():
    table = pd.concat([BAGS.replace({"b3": "Total"}), BAGS[:1].assign(bag="Total Recall")])
    assert len(sets_of(table).y) == 13


def test_a_total_is_no_agent_and_no_episode():
    table = crowd()
    totals = table.groupby(["run", "t", "act", "gain"], as_index=False)[["x", "y"]].sum()
    both = pd.concat([table, crowd(1).assign(run="south")])
    summed = both.groupby(["t", "who", "act", "gain"], as_index=False)[["x", "y"]].sum()
    for log, options in (
        ([table, totals.assign(who="Summe")], {}),
        ([table, totals.assign(who="Mean", x=1, y=0)], {"agent": "who"}),
        ([table, totals.assign(run="All")], {}),
        ([both, summed.assign(run="Total")], {}),
    ):
        with pytest.raises(mf.InputError, match="total"):
            read(pd.concat(log), **options)


@pytest.mark.parametrize("seed", range(20))
def test_small_counts_are_no_totals(seed):
    rng = np.random.default_rng(seed)
    t = np.arange(15).repeat(rng.integers(1, 8, 15))
    x, y = rng.poisson(1 + seed % 3, len(t)), rng.choice([-1, 1], len(t))
    assert len(read(pd.DataFrame({"run": 0, "t": t, "x": x, "y": y, "act": 0, "gain": 0}))) == 14


def test_a_saved_index_is_no_feature(tmp_path):
    BAGS.to_csv(path := tmp_path / "sets.csv")
    (once := pd.read_csv(path)).to_csv(path)
    for table in (path, once, pd.read_csv(path), pa.table(BAGS.sample(frac=1, random_state=0))):
        assert sets_of(table).populations.column_names == ["x", "y"]
    batch = mf.Populations(once.groupby("bag")[["Unnamed: 0", "x"]], context=once.iloc[:12, [0, 3]])
    assert (batch.column_names, batch.context_names) == (["x"], ["y"])
    assert_allclose(batch.values[:, 0], BAGS.sort_values("bag", kind="stable").x)
    released = ColumnNames(("Unnamed: 0", "x"))
    assert as_populations("given", [once[[*released.state]]], None, released).width == 2


def test_a_saved_index_is_no_column_of_plain_rows():
    rows = BAGS[["x", "y"]]
    saved = rows.reset_index(names="Unnamed: 0")
    assert mf.mmd(saved[:48], saved[48:]) == mf.mmd(rows[:48], rows[48:])
    fits = [mf.KernelRidge("rbf", ridge=0.1).fit(each, BAGS.x) for each in (saved, rows)]
    assert_allclose(fits[0].predict(saved), fits[1].predict(rows))


def test_classes_in_a_file_without_the_padded_one(tmp_path):
    table = BAGS.assign(x=BAGS.x + 9 * BAGS.gain, gain=np.array(["01", "10", "11"])[BAGS.gain])
    model = mf.DistributionClassifier(by="bag", view="moments", features=32).fit(table, "gain")
    (later := table[table.gain != "01"]).to_csv(path := tmp_path / "later.csv", index=False)
    assert model.score(path, "gain") == model.score(later, "gain") == 1


@pytest.mark.parametrize("codes", [["01", "02", "10"], ["003.0", "250.0", "401.9"]])
def test_codes_keep_their_zeros(tmp_path, codes):
    codes, path = np.array(codes), tmp_path / "log.csv"
    BAGS.assign(gain=codes[BAGS.gain]).to_csv(path, index=False)
    assert sorted(set(sets_of(path, are_labels=True).y)) == codes.tolist()
    crowd().assign(act=codes[crowd().gain]).to_csv(path, index=False)
    assert read(path).actions.tolist() == np.tile(codes, 4)[:11].tolist()
    assert read(path, agent="who").labels.tolist() == codes.tolist()


@pytest.mark.parametrize("spelling", ["a\xa0b", "a\u202fb", "a b\u200b", "\ufeffa b"])
def test_spaces_that_look_alike_make_one_label(tmp_path, spelling):
    mixed = np.where(np.arange(96) % 2, spelling, "a b")
    table = crowd().assign(run=mixed, act=mixed, y=mixed)
    table.to_csv(path := tmp_path / "log.csv", index=False)
    for source in (table, path):
        data = read(source)
        assert (data.actions.tolist(), data.report.categories) == (["a b"] * 11, {"y": 1})
    assert read(table.assign(act=spelling)).actions[0] == spelling
    assert len(sets_of(BAGS.assign(bag=mixed + BAGS.bag)).y) == 12
