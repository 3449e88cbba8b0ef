"""Tables as simulators and statistics programs write them."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.cli import main
from tests import alarms
from tests.sample_table import as_arrays, assert_same, fit, frame, read, steps_of

pytestmark = [alarms.no_signal, alarms.rare_actions]

TABLE = frame()
EXPECTED = as_arrays(TABLE)
POSITIONS = list(zip(TABLE.x, TABLE.y, strict=True))


@pytest.fixture(scope="module")
def plain_q():
    with pytest.warns(mf.DataWarning):
        return fit(read(TABLE)).q_values(TABLE)


def as_csv(table, folder, **options):
    table.to_csv(path := folder / "log.csv", index=False, **options)
    return path


def timeline(times):
    return pd.DataFrame({"t": times, "x": range(len(times)), "act": "go", "gain": 1.0})


@pytest.mark.parametrize("state", [["x", "y"], "pos"])
def test_records_are_rows_whatever_their_cells_hold(state):
    friends = [list(range(k % 4)) for k in range(len(TABLE))]
    records = TABLE.assign(friends=friends, pos=POSITIONS).to_dict("records")
    for source in (records, [records[:9], records[9:]]):
        assert_same(read(source, state=state, steps=steps_of(TABLE).to_dict("records")), EXPECTED)
    model = fit(read(records, state=state))
    assert_allclose(model.q_values(records), model.q_values(pd.DataFrame(records)))


def test_a_dict_for_each_step_still_holds_its_agents():
    steps = [
        rows.iloc[0].to_dict() | {"x": rows.x.tolist(), "y": rows.y.to_numpy(), "junk": [1]}
        for _, rows in TABLE.groupby(["run", "t"])
    ]
    assert_same(read(steps), EXPECTED)


def with_model_rows():
    own = steps_of(TABLE).drop(columns=["x", "y"])
    return pd.concat([TABLE.drop(columns=["act", "gain"]).assign(w=2.0), own], ignore_index=True)


@pytest.mark.parametrize("options", [{}, {"weight": "w"}, {"memory": "50kB"}])
def test_the_models_own_rows_are_no_agents(tmp_path, options):
    table = with_model_rows()
    for source in (table, table.sample(frac=1, random_state=0), as_csv(table, tmp_path)):
        with pytest.warns(mf.DataWarning, match="not counted as agents: 24 of them, such as"):
            data = read(source, **options)
        assert_same(data, EXPECTED)
        assert (data.report.rows, data.report.empty_rows) == (len(table), 24)


@alarms.empty_rows
def test_predictions_leave_out_empty_rows_unless_the_model_learned_from_them():
    table = with_model_rows()
    table.loc[0, "x"] = table.loc[1, "y"] = np.nan
    model = fit(read(table))
    expected = model.q_values(table[: len(TABLE)])
    assert_allclose(model.q_values(table), expected, atol=1e-6)
    function = model.fitted_.function
    released = replace(function, schema=replace(function.schema, keeps_empty_rows=True))
    model.fitted_ = replace(model.fitted_, function=released)
    assert np.abs(model.q_values(table) - expected).max() > 0.01


def test_a_table_without_any_state_is_refused():
    with pytest.raises(mf.InputError, match="no rows with a state"):
        read(TABLE.assign(x=np.nan, y=np.nan))


@pytest.mark.parametrize(
    "form",
    [
        "%a %b %d %Y %H:%M:%S GMT{sign}0{hours}00",
        "%a %b %d %Y %H:%M:%S GMT{sign}0{hours}00 (Some Zone Time)",
        "%Y-%m-%d %H:%M UTC{sign}{hours}",
        "%b %d, %Y %I:%M %p GMT{sign}{hours}:00",
        "%a %b %d %H:%M:%S GMT{sign}0{hours}:00 %Y",
    ],
)
@pytest.mark.parametrize(("zone", "day"), [("Europe/Berlin", "10-25"), ("US/Eastern", "11-01")])
def test_an_offset_after_gmt_is_east_of_it(form, zone, day):
    times = pd.date_range(f"2025-{day} 21:00", periods=10, freq="h", tz=zone)
    offsets = [time.strftime("%z") for time in times]
    texts = [
        t.strftime(form.format(sign=z[0], hours=z[2])) for t, z in zip(times, offsets, strict=True)
    ]
    data = read(
        timeline(texts), state="x", episode=None, steps=timeline(times).assign(gain=range(10))
    )
    assert data.rewards.tolist() == data.states.values[:, 0].tolist() == list(range(9))


def test_an_offset_from_another_zone_is_refused():
    with pytest.raises(mf.InputError, match="is not a step"):
        read(timeline([f"2025-10-25 0{k}:00 CET+1" for k in range(3)]), state="x", episode=None)


@pytest.mark.parametrize(
    "form",
    [
        "2030-{m}-{d} {h}:00:00",
        "2030-{m}-{d}T{h}:00Z",
        "{d}.{m}.2030 {h}:00",
        " {m}/{d}  {h}:00:00",
    ],
)
def test_midnight_as_24(form):
    days = [("07", "31"), ("08", "01")]
    texts = [form.format(m=m, d=d, h=f"{h:02}") for m, d in days for h in range(1, 25)]
    data = read(timeline(texts)[::-1], state="x", episode=None)
    assert data.states.values[:, 0].tolist() == list(range(47))


@pytest.mark.parametrize("every", [None, 0.1])
@pytest.mark.parametrize(
    "clock", [np.cumsum([0] + [0.1] * 5), np.arange(6, dtype="f4") / 10, np.arange(6) / 10 + 4e-4]
)
def test_clocks_that_differ_by_rounding(every, clock):
    clock = clock.astype(float)
    agents, steps = TABLE[["run", "t", "x", "y"]], steps_of(TABLE)
    assert (clock != np.arange(6) / 10).any()
    for own, theirs in ((clock[agents.t], steps.t / 10), (agents.t / 10, clock[steps.t])):
        assert_same(read(agents.assign(t=own), steps=steps.assign(t=theirs), every=every), EXPECTED)


def test_clocks_that_differ_by_under_two_percent_of_a_step():
    steps = steps_of(TABLE).eval("t = 900 * t + 3")
    assert_same(read(TABLE[["run", "t", "x", "y"]].eval("t = 900 * t"), steps=steps), EXPECTED)


def test_clocks_that_really_differ_are_not_joined():
    with pytest.raises(mf.InputError, match="shares no step"):
        read(TABLE, steps=steps_of(TABLE).assign(t=lambda steps: steps.t + 0.05))


@pytest.mark.parametrize("kind", [pa.string_view(), pa.large_string()])
def test_dictionaries_as_polars_gives_them(kind):
    table = TABLE.assign(zone=np.where(TABLE.x > 0, "north", "south"))
    arrow = pa.table(table)
    for name in ("zone", "act"):
        codes, levels = pd.factorize(table[name])
        indices = pa.array(codes, pa.uint32(), mask=codes < 0)
        column = pa.DictionaryArray.from_arrays(indices, pa.array(list(levels), kind))
        arrow = arrow.drop_columns(name).append_column(name, column)
    assert_same(read(arrow, state=["x", "zone"]), read(table, state=["x", "zone"]))


@pytest.mark.parametrize(
    ("cell", "mark"), [(".", "."), ("?", ["-", "?"]), (-999.0, -999), (-9.9, "-9.9")]
)
def test_marks_for_missing_cells(tmp_path, cell, mark):
    is_missing = TABLE.index % 7 == 0
    gaps = TABLE.assign(x=TABLE.x.mask(is_missing))
    table = gaps.assign(x=[cell if gap else x for gap, x in zip(is_missing, TABLE.x, strict=True)])
    table["gain"] = [cell if np.isnan(gain) else gain for gain in table.gain]
    path = as_csv(
        table, tmp_path, **({} if isinstance(cell, str) else {"sep": ";", "decimal": ","})
    )
    for source in (table, path):
        assert_same(data := read(source, missing=mark), read(gaps))
    fit(data).save(tmp_path / "policy.mf")
    model = mf.load(tmp_path / "policy.mf")
    assert_allclose(model.q_values(path), model.q_values(gaps))


@alarms.few_agents
def test_the_flag_for_missing_cells(tmp_path, capsys):
    path = as_csv(TABLE.assign(x=TABLE.x.mask(TABLE.index == 3)), tmp_path, na_rep=".")
    policy = tmp_path / "policy.mf"
    columns = "--step t --episode run --state x,y --action act --reward gain"
    line = f"fit {path} {columns} --gamma 0 --out {policy}"
    assert main(line.split()) == 2
    assert "missing=" in capsys.readouterr().err
    assert main([*line.split(), "--missing", "-999,."]) == 0
    assert "'x' has 1 missing cell" in capsys.readouterr().err
    as_csv(TABLE.assign(x=TABLE.x.mask(TABLE.index == 3)), tmp_path, na_rep="?")
    assert main(["predict", str(policy), str(path), "--missing", "?"]) == 0


@pytest.mark.parametrize(
    "cell",
    [
        lambda x, y: (x, y),
        lambda x, y: np.array([x, y]),
        "[{} {}]".format,
        "({}, {})".format,
        "{{{},{}}}".format,
        "Float64[{},{}]".format,
        "array([{}, {}], dtype=float32)".format,
        "(np.float64({}), np.float64({}))".format,
    ],
)
def test_a_position_in_one_cell(tmp_path, cell, plain_q):
    table = TABLE.assign(pos=[cell(*each) for each in POSITIONS]).drop(columns=["x", "y"])
    table.to_parquet(tmp_path / "log.parquet")
    for source in (table, tmp_path / "log.parquet", as_csv(table, tmp_path, sep=";")):
        assert_same(data := read(source, state="pos"), EXPECTED)
    fit(data).save(tmp_path / "policy.mf")
    model = mf.load(tmp_path / "policy.mf")
    assert model.summary()["data"]["state"] == ["pos[0]", "pos[1]"]
    assert_allclose(model.q_values(table), plain_q, atol=1e-6)


def netlogo(items):
    return f"[{' '.join(map(str, items))}]"


@pytest.mark.parametrize("cell", [list, netlogo])
@pytest.mark.parametrize("state", [["x", "y"], "pos"])
def test_all_agents_in_one_cell(cell, state, plain_q):
    groups = TABLE.assign(pos=[*map(cell, POSITIONS)]).groupby(["run", "t"])
    table = steps_of(TABLE).assign(
        **{name: groups[name].agg(cell).to_numpy() for name in ("x", "y", "pos")}
    )
    assert_same(data := read(table, state=state, lists="agents"), EXPECTED)
    assert_allclose(fit(data).q_values(table), plain_q, atol=1e-6)
    with pytest.raises(mf.InputError, match="lists='agents'"):
        read(table, state=state)


@pytest.mark.parametrize(
    "cell", [["big dog", "cat"], '["big dog" "cat"]', "['big dog', 'cat']", ["big dog"]]
)
def test_an_agents_label_may_hold_a_space(cell):
    data = read(steps_of(TABLE).assign(x=[cell] * 24), state="x", lists="agents")
    assert "big dog" in data.states.schema.state[0].levels
    assert set(data.states.sizes) == {1 + ("cat" in cell)}


def test_records_whose_lists_could_be_either_are_named():
    records = TABLE.assign(pos=[*map(list, POSITIONS)]).to_dict("records")
    with pytest.warns(mf.DataWarning, match="several dicts share a step"):
        assert_same(read(records, state="pos"), EXPECTED)
    assert read(records, state="pos", lists="agents").report.rows == 2 * len(TABLE)


def test_lists_that_could_be_either_are_named():
    table = steps_of(TABLE.assign(pos=POSITIONS))
    with pytest.warns(mf.DataWarning, match="'pos' are read as the columns of one agent"):
        data = read(table, state="pos")
    assert_same(data, read(table, state="pos", lists="columns"))
    assert_same(data, read(table))


def test_lists_that_cannot_be_read_are_refused():
    table = steps_of(TABLE).assign(x="[1 2 3]", y="[1 2]", t2=range(24))
    with pytest.raises(mf.InputError, match="is not as long as the list in column 'x'"):
        read(table, lists="agents")
    with pytest.raises(mf.InputError, match="give each number its own column"):
        read(table, state="t2", context="x")
    with pytest.raises(mf.InputError, match="'5 2' is not a number"):
        read(TABLE.assign(x="(1,5 2,5)"))


def test_ranges_stay_categories():
    table = TABLE.assign(
        band=np.where(TABLE.x > 0, "[0,5]", "(-5,0]"), cell=[(k % 2, 1) for k in TABLE.index]
    )
    table["site"] = np.where(table.y > 0, "north[1]", "south[1]")
    data = read(table, state=["band", "cell", "site"], categorical="cell")
    assert data.report.categories == {"band": 2, "cell": 2, "site": 2}


def test_a_file_given_twice_is_named_and_read_once(tmp_path):
    path = as_csv(TABLE, tmp_path)
    with pytest.warns(mf.DataWarning, match=r"log\.csv is listed twice"):
        assert_same(read([tmp_path, path]), EXPECTED)
    shutil.copy(path, tmp_path / "log_2.csv")
    with pytest.warns(mf.DataWarning, match=r"log_2\.csv is a copy of .*log\.csv"):
        assert read(tmp_path).report.rows == 2 * len(TABLE)


def test_labels_that_differ_in_letter_case_are_named():
    is_other = (TABLE.act == "heat") & (TABLE.run == 0)
    table = TABLE.assign(mode=TABLE.act.mask(is_other, "Heat"))
    with pytest.warns(mf.DataWarning, match="column 'mode' has both 'Heat' and 'heat'"):
        read(table, state=["x", "mode"])
    with pytest.warns(mf.DataWarning, match="actions has both 'Heat' and 'heat'"):
        read(table, action="mode")
    with pytest.warns(mf.DataWarning, match="actions has both 'Heat' and 'heat'"):
        as_arrays(table.assign(act=table["mode"]))


def test_dates_among_the_state_columns_are_named():
    with pytest.warns(mf.DataWarning, match="column 'day' holds dates"):
        read(TABLE.assign(day=[f"2030-01-1{t}" for t in TABLE.t]), state=["x", "day"])


def test_an_extreme_reward_is_named_by_its_row(tmp_path):
    table = frame(runs=20)
    is_glitch = (table.run == 7) & (table.t == 2)
    where = f"row {is_glitch.argmax() + 2}, column 'gain' has the reward"
    doubtful, glitched = (
        read(as_csv(table.assign(gain=table.gain.mask(is_glitch, each)), tmp_path))
        for each in (99, -9999)
    )
    with pytest.warns(mf.DataWarning) as said:
        fit(doubtful)
    assert any(f"{where} 99" in str(each.message) for each in said)
    with pytest.raises(mf.InputError, match=f"{where} -9999"):
        mf.MFFQI().fit(mf.embed(glitched[3:], features=2))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("labels", [[0, 1, 2, 3], ["a", "b", "c", "d"], [1, 2, "c", "d"]])
def test_chunks_keep_their_tables_episodes(labels):
    table = TABLE.assign(run=np.array(labels, object)[TABLE.run])
    chunks = [read(table[TABLE.run < 2]), read(table[TABLE.run >= 2])]
    joined = mf.Transitions.from_chunks(lambda: chunks)
    assert joined._steps.episode.tolist() == np.arange(4).repeat(5).tolist()
    with pytest.warns(UserWarning, match=f"1 episodes, such as '?{labels[1]}'?, appear in several"):
        mf.Transitions.from_chunks(lambda: [chunks[0], read(table[TABLE.run >= 1])])
