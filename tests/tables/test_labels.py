"""What a column's cells are taken for, whatever the format, the order and the budget."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from tests.sample_table import read


def column(x, **others):
    """Ten agents a step."""
    rows = {"run": 0, "t": np.arange(len(x)) // 10, "x": x, "y": 0, "act": "a", "gain": 1}
    return pd.DataFrame(rows | others)


def steps(**columns):
    rows = {"run": 0, "t": range(4), "x": 0, "y": 0, "act": "a", "gain": range(4)}
    return pd.DataFrame(rows | columns)


def as_csv(table, path, **options):
    table.to_csv(path, index=False, **options)
    return path


def levels(data):
    return data.states.schema.state[0].levels


def ways(table):
    """Its parts in both orders, and in small blocks."""
    parts = [table[:400], table[400:]]
    return [(table, "auto"), (table, "1MiB"), (parts, "auto"), (parts[::-1], "auto")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["none"] * 400 + ["mild"] * 200, ("mild", "none")),
        (["1", "2"] * 200 + ["3+"] * 500, ("1", "2", "3+")),
        (["true"] * 400 + ["maybe"] * 200, ("maybe", "true")),
        (["inf"] * 400 + ["sus"] * 200, ("inf", "sus")),
        (["4G"] * 400 + ["5G"] * 200, ("4G", "5G")),
        (["none"] * 400 + ["1.5"] * 200, None),
        (["true"] * 400 + ["0"] * 199 + ["false"], None),
    ],
)
def test_the_whole_column_decides_its_kind(cells, expected):
    found = [read(source, memory=memory) for source, memory in ways(column(cells))]
    for data in found:
        assert levels(data) == expected
        np.testing.assert_array_equal(data.states.values, found[0].states.values)
        assert (f"categories: 'x' ({len(expected or ())})" in str(data.report)) == bool(expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["-"] * 400 + ["1", "2"] * 100, "'-' is not a number"),
        (["unknown"] * 400 + ["1.5", "2.5"] * 100, "'unknown' is not a number"),
        (["12%", "15%"] * 300, "remove the unit"),
        (["1.5 kW", "2 kW"] * 300, "remove the unit"),
        (["1", "2"] * 200 + ["many"] * 200, "'many' is not a number"),
        (["2"] * 400 + ["true"] * 200, "'true' is not a number"),
    ],
)
def test_spoilt_numbers_are_no_categories(cells, message):
    for source, memory in ways(column(cells)):
        with pytest.raises(mf.InputError, match=f"{message}.*categorical="):
            read(source, memory=memory)
    assert levels(read(column(cells), categorical="x")) == tuple(sorted(set(cells)))


@pytest.mark.parametrize(
    "labels", [["1.0", "1.50"], ["faux", "true"], ["NA", "null"], ["1", "1.0"]]
)
def test_typed_text_stays_as_written(labels, tmp_path):
    table = steps(act=labels * 2, x=labels * 2)
    table.to_parquet(tmp_path / "log.parquet")
    for source in (table, tmp_path / "log.parquet"):
        data = read(source, categorical="x")
        assert data.actions.tolist() == (labels * 2)[:3]
        assert levels(data) == tuple(labels)


def test_labels_that_only_look_like_one_number(tmp_path):
    table = steps(run=["1.1", "1.1", "1.10", "1.10"], x=["1.1", "1.10", "EU", "NA"])
    parts = [as_csv(table[:2], tmp_path / "a.csv"), as_csv(table[2:], tmp_path / "b.csv")]
    for source, last in ((table, ("NA",)), (as_csv(table, tmp_path / "log.csv"), ()), (parts, ())):
        data = read(source, categorical="x")
        assert data.rewards.tolist() == [0, 2]
        assert levels(data) == ("1.1", "1.10", "EU", *last)
    assert read(steps(run=["NA", "NA", "EU", "EU"])).rewards.tolist() == [2, 0]
    path = as_csv(steps(act=["1.1", "1.10"] * 2), tmp_path / "log.csv")
    with pytest.raises(mf.InputError, match=r"'1.10' is the same number as '1.1'.*categorical="):
        read(path)
    assert read(path, categorical="act").actions.tolist() == ["1.1", "1.10", "1.1"]


def test_accents_and_padding_make_no_new_label(tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(
        steps(x=["éco", "e\u0301co", "éco?", "b"]).to_csv().encode().replace(b"?", b"\0")
    )
    assert levels(read(path)) == ("b", "éco")


DAY = pd.Timestamp("2024-03-14")


@pytest.mark.parametrize(
    "run", [DAY, DAY.date(), DAY.replace(hour=6), DAY.tz_localize("Asia/Tokyo"), "1.50", 1.5, True]
)
def test_episodes_match_between_formats(run, tmp_path):
    table = steps(run=run)
    path = as_csv(table[2:], tmp_path / "log.csv", sep=";", decimal=",", float_format="%.2f")
    table[:2].to_parquet(tmp_path / "log.parquet")
    assert read([tmp_path / "log.parquet", path]).rewards.tolist() == [0, 1, 2]


def test_dates_in_two_forms_are_refused():
    with pytest.raises(mf.InputError, match="write them all like 2024-03-01"):
        read([steps(run=DAY)[:2], steps(run="14/03/2024")[2:]])


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["cool", "heat"], ["heat_ok", "cool_ok"]),
        (["cool", "heat"], ["allowHeat", "allowCool"]),
        (["cool", "heat"], ["HEATING", "cancool"]),
        (["heat", "pre-heat"], ["can_pre_heat", "can_heat"]),
        ([-1, 1], ["can_1", "can_-1"]),
        ([0, 1], "can_1"),
    ],
)
def test_flag_columns_are_found_by_their_action(labels, names):
    flags = dict(zip(np.atleast_1d(names), ([0, 1, 1, 1], 1), strict=False))
    data = read(steps(act=labels * 2, **flags), allowed=names)
    assert data.states.allowed.tolist() == [[True, False], [True, True], [True, True]]


@pytest.mark.parametrize(
    ("columns", "allowed", "message"),
    [
        ({"first": 1, "second": 1}, ["first", "second"], "mapping"),
        ({"mask1": 1, "mask2": 1}, ["mask1", "mask2"], "mapping"),
        ({"ok": [0, 1, 0, 1]}, "ok", "mapping"),
        ({"ok": [[1, 0], [1, 1]] * 2}, "ok", "lists of flags"),
    ],
)
def test_flags_without_an_action_are_refused(columns, allowed, message):
    with pytest.raises(mf.InputError, match=message):
        read(steps(act=[0, 1] * 2, **columns), allowed=allowed)
