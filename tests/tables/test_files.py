"""Tables as people save them give the clean table's transitions, or an error that says where."""

import gzip
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mf_scale as mf
from tests.sample_table import as_arrays, assert_same, fit, frame, populations, read

TABLE = frame()
EXPECTED = as_arrays(TABLE)
CLEAN = TABLE.to_csv(index=False)
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",")
HEADER, BODY = CLEAN.split("\n", 1)


def saved(tmp_path, content, name="log.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def with_cell(row, column, text):
    """`row` as a spreadsheet counts."""
    lines = [line.split(",") for line in CLEAN.splitlines()]
    lines[row - 1][lines[0].index(column)] = text
    return "".join(",".join(line) + "\n" for line in lines)


def test_every_form_gives_the_same_q_values(tmp_path):
    table = frame(runs=12)
    table.to_csv(tmp_path / "log.csv", index=False)
    table.to_parquet(tmp_path / "log.parquet")
    probes = populations(frame(seed=1))
    expected = fit(as_arrays(table)).q_values(probes)
    assert np.ptp(expected) > 0.5
    for source in (
        tmp_path / "log.csv",
        tmp_path / "log.parquet",
        table.sample(frac=1, random_state=0),
    ):
        np.testing.assert_allclose(fit(read(source)).q_values(probes), expected, atol=1e-5)


VARIANTS = {
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "bars": TABLE.to_csv(index=False, sep="|"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": GERMAN,
    "semicolons with points": TABLE.to_csv(index=False, sep=";"),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": GERMAN.encode("utf-16"),
    "big-endian utf-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "gzipped utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": f'Readings, by run; "draft\n\n{CLEAN}',
    "separator hint": f"sep=;\n{GERMAN}",
    "empty rows": CLEAN.replace("\n1,", "\n\n,,,,,\n  \n,,\n1,") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": TABLE.to_csv(index=False, quoting=1).replace(",", ", "),
    "spaces within quotes": TABLE.assign(note='a, "b", "').to_csv(index=False),
    "letter case": f"{HEADER.upper()}\n{BODY}",
    "NA": TABLE.to_csv(index=False, na_rep="NA"),
    "n/a": TABLE.to_csv(index=False, na_rep="n/a"),
    "index column": TABLE.to_csv(),
    "all quoted": TABLE.to_csv(index=False, quoting=1),
    "rows end in a comma": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "header ends in a comma": f"{HEADER},\n{BODY}",
    "notes over two lines": TABLE.assign(note='a "b",\nc').to_csv(index=False),
    "steps as floats": TABLE.astype({"t": float, "run": float}).to_csv(index=False),
    "exponents": TABLE.to_csv(index=False, float_format="%.5E", sep=";", decimal=","),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, tmp_path):
    assert_same(read(saved(tmp_path, VARIANTS[name])), EXPECTED)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_accents(encoding, tmp_path):
    table = TABLE.replace({"heat": "chauffé €"}).rename(columns={"x": "Température"})
    path = saved(tmp_path, table.to_csv(index=False).encode(encoding))
    assert set(read(path, state=["température", "y"]).actions) == {"chauffé €", "idle"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_long_file_whose_last_rows_show_its_encoding(encoding, tmp_path):
    rows = f"0,0,1,1,idle,1,{'a note ' * 99}\n\n,,\n" * 2000 + "0,1,1,1,é,1,\n0,2,1,1,,,\n"
    text = f"{HEADER},note\n{rows}"
    assert read(saved(tmp_path, text.encode(encoding))).actions.tolist() == ["idle", "é"]
    with pytest.raises(mf.InputError, match="row 6004, column 't'"):
        read(saved(tmp_path, f"{text}0,,1,1,,,".encode(encoding)))


def test_a_last_cell_may_hold_what_looks_like_a_row(tmp_path):
    text = f'{HEADER},note\n0,0,1,1,idle,1,\n0,1,1,1,,,"one\n{HEADER},eight"\n'
    assert read(saved(tmp_path, text)).actions.tolist() == ["idle"]


@pytest.mark.parametrize("seed", range(4))
def test_neither_row_order_nor_budget_matters(seed, tmp_path):
    rng = np.random.default_rng(seed)
    sizes = np.append(rng.integers(1, 400, 39), 9000)[rng.permutation(40)]
    number = np.arange(40).repeat(sizes)
    table = pd.DataFrame({"run": number // 10, "t": number % 10, "act": number % 3, "gain": number})
    table["x"], table["y"] = rng.integers(99, size=(2, len(table))).astype(float)
    table.loc[len(table) // 2, "y"] = 0.1  # From here on, float32 is not enough.
    table["note"] = "two\nlines"
    orders = (
        table,
        table.sample(frac=1, random_state=seed),
        table.sort_values(["x", "t"]),
        table[::-1],
    )
    orders[seed].to_csv(tmp_path / "log.csv", index=False)
    for source in (orders[seed], tmp_path / "log.csv"):
        data = read(source, memory="1MB")
        assert isinstance(data._store.parts[0][1].values.cells, np.memmap)
        assert_same(data, as_arrays(table))


def test_folders_lists_and_other_frames(tmp_path):
    TABLE.to_parquet(tmp_path / "hive", partition_cols=["run"])
    (tmp_path / "hive" / "_SUCCESS").touch()
    (tmp_path / "mixed").mkdir()
    TABLE[:31].to_csv(tmp_path / "mixed" / "a.csv.gz", index=False, sep=";", decimal=",")
    TABLE[31:].iloc[:, ::-1].to_parquet(tmp_path / "mixed" / "b.parquet")
    TABLE.set_index(["run", "t"]).to_parquet(tmp_path / "indexed.parquet")
    sources = [
        *(tmp_path / name for name in ("hive", "mixed", "indexed.parquet")),
        [TABLE[50:], TABLE[:50]],
        TABLE.set_index(["run", "t"]),
        TABLE.convert_dtypes(),
        TABLE.astype({"act": "category", "run": "category", "x": object}),
        TABLE.reindex(range(len(TABLE) + 2)),
        pa.table(TABLE),
    ]
    for source in sources:
        assert_same(read(source), EXPECTED)


def test_an_index_that_parquet_keeps_aside(tmp_path):
    table = pd.DataFrame({"x": [1.0, 2, 3], "y": 0, "act": 1, "gain": [5, 6, 7]}).rename_axis("t")
    table.to_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet", episode=None).rewards.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell(3, "act", "cool"), r"log.csv, row 3, column 'act': 'cool' differs from .*row 2"),
        (with_cell(9, "x", "high"), r"log.csv, row 9, column 'x': 'high' is not a number"),
        (with_cell(9, "x", "true"), r"row 9, column 'x': 'true' is not a number"),
        (with_cell(9, "x", "inf"), r"row 9, column 'x': 'inf' is"),
        (with_cell(9, "gain", "lots"), r"row 9, column 'gain': 'lots' is not a number"),
        (with_cell(9, "t", ""), r"row 9, column 't': an empty cell does not say where"),
        (with_cell(9, "t", "later"), r"row 9, column 't': 'later' is not a number"),
        (with_cell(9, "x", '"1,5"'), r"row 9, column 'x'.*Other cells mark decimals with '.'"),
        (with_cell(9, "x", "1,5"), r"row 9 has 7 cells, but the header has 6"),
        (with_cell(9, "gain", '"0.5'), r"row 9 opens a quotation mark"),
        (with_cell(9, "x", '"0.5'), r"row 9 opens a quotation mark"),
        (
            "Title\n\n" + with_cell(9, "x", "?").replace("\n0,1", "\n \n0,1", 1),
            r"row 12, column 'x'",
        ),
        (
            CLEAN.replace("gain", "gian"),
            r"log.csv, row 1, has no column 'gain'; did you mean 'gian'",
        ),
        (CLEAN.replace(",y,", ",x,"), r"2 columns named 'x'"),
        (HEADER, r"has no rows"),
        ("", r"is empty"),
        (gzip.compress(CLEAN.encode())[:-40], r"damaged or cut short"),
        (TABLE.to_parquet()[:-40], r"damaged or cut short"),
        (b"PK\x03\x04rest", r"workbook"),
        (bytes(range(256)) * 9, r"not text"),
        (CLEAN.encode("utf-16-be"), r"UTF-16 with a byte-order mark"),
        (with_cell(9, "gain", '"0.5') + BODY * 2000, r"row 9 .*opens a quotation mark"),
        (CLEAN.encode("utf-16")[:-1], r"damaged or cut short"),
    ],
    ids=range(23),
)
def test_errors_say_where(content, message, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        read(saved(tmp_path, content))


def test_a_missing_reward_in_mid_episode(tmp_path):
    table = TABLE.copy()
    rows = table.index[(table.run == 1) & (table.t == 2)]
    table.loc[rows, "gain"] = np.nan
    place = f"log.csv, row {rows[0] + 2}, column 'gain': the reward of run 1, t 2 is missing"
    with pytest.raises(mf.InputError, match=re.escape(place)):
        read(saved(tmp_path, table.to_csv(index=False)))


def test_thousands_or_decimals(tmp_path):
    text = "run;t;x;y;act;gain\n0;0;1.250;{};a;1\n0;1;2.500;2;a;1\n"
    with pytest.raises(mf.InputError, match=r"row 2, column 'x': '1.250' is ambiguous.*decimal="):
        read(saved(tmp_path, text.format(1)))
    for y, decimal, x in (
        ("1", ".", 1.25),
        ("1", ",", 1250),
        ("0,5", None, 1250),
        ("0.5", None, 1.25),
    ):
        assert read(saved(tmp_path, text.format(y)), decimal=decimal).states.values[0, 0] == x


def test_an_identifier_is_refused_before_the_rest_is_read(tmp_path):
    rows = "".join(f"0,0,meter-{k},1,a,1\n" for k in range(200_000))
    with pytest.raises(mf.InputError, match=r"row 102, column 'x'.*limit of 100 distinct values"):
        read(saved(tmp_path, f"{HEADER}\n{rows}a broken row\n"), memory="10MB")
