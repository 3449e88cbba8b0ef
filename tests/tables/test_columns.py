"""Categories, missing cells, weights, context and masks, in the fit and in later tables."""

import csv
import enum
import json

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from mf_scale.cli import main
from mf_scale.tables.columns.median import median
from tests import alarms
from tests.sample_table import as_arrays, assert_same, fit, frame, populations, read, steps_of


def rich(seed):
    table, rng = frame(runs=10, seed=seed), np.random.default_rng(seed)
    return table.assign(
        x=table.x.mask(rng.random(len(table)) < 0.2),
        zone=rng.choice(["south", "north", None], len(table)),
        on=rng.random(len(table)) < 0.5,
        w=rng.integers(1, 4, len(table)),
        hour=(3 * table.run + table.t) % 24,
        sky=np.where((table.run + table.t) % 3, "clear", "rain"),
        can_heat=(table.act == "heat") | (table.t % 2 == 0),
    )


TABLE, LATER = rich(0), rich(1)
RICH = {
    "state": ["x", "zone", "on"],
    "context": ["hour", "sky"],
    "weight": "w",
    "allowed": {"heat": "can_heat"},
    "size": True,
}


def by_hand(table):
    """The features that the manual describes, made with pandas."""
    known = TABLE.dropna(subset="x")
    fill = np.quantile(known.x.repeat(known.w), 0.5, method="inverted_cdf")
    features = {
        "a": table.x.fillna(fill),
        "b": table.x.isna(),
        "c": table.zone == "north",
        "d": table.zone == "south",
        "e": table.zone.isna(),
        "f": table.on,
    }
    steps, totals = steps_of(table), table.groupby(["run", "t"]).w.sum()
    return mf.Populations(
        populations(table.assign(**features), features),
        weights=table.w.to_numpy(),
        context=np.column_stack(
            [steps.hour, steps.sky == "clear", steps.sky == "rain", np.log(totals)]
        ),
        allowed=np.column_stack([steps.can_heat, np.ones(len(steps))]),
    )


@pytest.fixture(scope="module")
def model():
    return fit(read(TABLE, **RICH))


@pytest.fixture(scope="module")
def plain():
    return fit(as_arrays(TABLE, by_hand(TABLE)))


def test_features(tmp_path):
    TABLE.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    for source in (TABLE, tmp_path / "log.csv"):
        data = read(source, **RICH)
        assert_same(data, as_arrays(TABLE, by_hand(TABLE)))
        assert data.report.missing == {"x": TABLE.x.isna().sum(), "zone": TABLE.zone.isna().sum()}


def test_later_tables_are_matched_by_name(model, plain, tmp_path):
    expected, choices = plain.q_values(by_hand(LATER)), plain.predict(by_hand(LATER))
    assert (choices != plain.actions_[expected.argmax(1)]).any()  # The masks matter.
    model.save(tmp_path / "policy.mf")
    LATER.to_csv(tmp_path / "later.csv")
    jumbled = LATER.sample(frac=1, random_state=0).iloc[:, ::-1].rename(columns=str.upper)
    apart = [group.drop(columns=["run", "t"]) for _, group in LATER.groupby(["run", "t"])]
    loaded = mf.load(tmp_path / "policy.mf")
    for table in (jumbled.drop(columns=["ACT", "GAIN"]), tmp_path / "later.csv", apart):
        np.testing.assert_allclose(loaded.q_values(table), expected, atol=1e-5)
        assert loaded.predict(table).tolist() == choices.tolist()
    bare, steps = LATER.drop(columns=RICH["context"]), steps_of(LATER)
    for context in (steps[::-1], steps[["sky", "hour"]]):
        np.testing.assert_allclose(model.q_values(bare, context), expected, atol=1e-5)
    one = model.q_values(apart[0][["x", "zone", "on", "w"]], {"hour": 0, "sky": "rain"})
    np.testing.assert_allclose(one, expected[:1], atol=1e-5)
    states = read(LATER, **RICH | {"state": ["on", "zone", "x"]}).states
    np.testing.assert_allclose(model.q_values(states), expected[steps.act.notna()], atol=1e-5)


def test_an_embedded_batch_keeps_the_columns(model, tmp_path):
    mf.embed(read(TABLE, **RICH), features=32, out=tmp_path / "batch.mf")
    refit = fit(mf.load(tmp_path / "batch.mf"))
    np.testing.assert_allclose(refit.q_values(LATER), model.q_values(LATER), atol=1e-6)


@pytest.mark.parametrize("column", ["zone", "hour", "w", "can_heat"])
def test_a_missing_column_is_an_error(model, column):
    with pytest.raises(mf.InputError, match=f"no column '{column}'"):
        model.predict(LATER.drop(columns=column))


def test_what_the_fit_never_saw_is_a_warning(model, plain):
    with pytest.warns(mf.DataWarning, match="'zone' has categories that the fit never saw: 'east'"):
        unseen = model.q_values(LATER.replace({"north": "east"}))
    expected = by_hand(LATER)
    expected.values[:, 2] = 0
    np.testing.assert_allclose(unseen, plain.q_values(expected), atol=1e-5)
    with pytest.warns(mf.DataWarning, match="'hour' has missing cells"):
        assert np.isfinite(model.q_values(LATER.assign(hour=None))).all()


def test_weight_two_is_a_duplicate(model):
    repeated = TABLE.loc[TABLE.index.repeat(TABLE.w)].assign(w=1)
    np.testing.assert_allclose(model.q_values(repeated), model.q_values(TABLE), atol=1e-5)
    embeddings = [
        mf.MeanEmbedding(32).fit(read(table, **RICH).states).transform(LATER)
        for table in (TABLE, repeated)
    ]
    np.testing.assert_allclose(*embeddings, atol=1e-5)


def test_masks_in_other_forms():
    lists = TABLE.can_heat.map({True: ["heat", "idle"], False: ["idle"]})
    table = TABLE.assign(lists=lists, text=lists.str.join("|"), can_idle=True)
    expected = read(TABLE, allowed=RICH["allowed"])
    for allowed in ("lists", "text", ["can_idle", "can_heat"], "can_heat"):
        assert_same(read(table, allowed=allowed), expected)
    with pytest.raises(mf.InputError, match=r"row \d+ .*'can_heat'.*forbids 'idle'"):
        read(TABLE, allowed={"idle": "can_heat"})
    with pytest.warns(UserWarning, match="allowed names 'haet'"):
        read(TABLE, allowed={"haet": "can_heat"})


def test_numbers_as_categories():
    kinds = enum.Enum("Kind", "A B")
    table = TABLE.assign(kind=[kinds(1 + flag) for flag in TABLE.on], code=1 + TABLE.on)
    expected = read(table.assign(text=table.code.map("k{}".format)), state="text")
    assert expected.states.width == 2
    assert_same(read(table, state="kind"), expected)
    assert_same(read(table, state="code", categorical="code"), expected)


def test_context_that_only_the_last_steps_lack():
    steps = steps_of(TABLE).dropna(subset="act")
    with pytest.warns(mf.DataWarning, match="'hour' is missing in 10 last steps"):
        data = read(TABLE[["run", "t", "y"]], state="y", steps=steps, context="hour")
    assert data.next_states.context[:5, 0].tolist() == [1, 2, 3, 4, 4]


def test_chunks_with_other_categories_are_refused():
    other = TABLE.replace({"north": "east"}).eval("run = run + 10")
    chunks = [read(table, state=["y", "zone"]) for table in (TABLE, other)]
    with pytest.raises(mf.InputError, match="read them together"):
        mf.Transitions.from_chunks(lambda: chunks)


@pytest.mark.parametrize("seed", range(5))
def test_median(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([-1e9, 0, 1e9]) + rng.standard_cauchy(50 + seed).round(seed)
    weights = rng.integers(0, 4, len(values))
    expected = np.quantile(values.repeat(weights), 0.5, method="inverted_cdf")
    assert median(np.append(values, np.nan), np.append(weights, 9.0)) == expected


@alarms.few_agents
@alarms.no_signal
def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = TABLE.replace({"heat": "=1+1", "idle": "@idle"}).assign(
        run=TABLE.run.map("-r{}".format)
    )
    table[["run", "t", "x", "zone", "on", "w"]].to_csv("agents.tsv.gz", sep="\t")
    steps_of(table).to_parquet("steps.parquet")
    flags = (
        "agents.tsv.gz --steps steps.parquet --step t --episode run --state x,zone --state on "
        "--action act --reward gain --context hour,sky --weight w --allowed =1+1=can_heat --size"
    )
    fixed = "--gamma 0.8 --view raw --rank 8 --ridge 1e-3 --iterations 5 --outer rbf --features 32"
    assert main(f"embed {flags} --features 32 --out batch.mf".split()) == 0
    assert "Made 50 transitions" in capsys.readouterr().err
    expected = fit(read(table, **RICH | {"allowed": {"=1+1": "can_heat"}}))
    for data in (flags, "batch.mf"):
        assert main(f"fit {data} {fixed} --out policy.mf".split()) == 0
        capsys.readouterr()
        line = "predict policy.mf agents.tsv.gz --steps steps.parquet --out choices.csv --json"
        assert main(line.split()) == 0
        answer = json.loads(capsys.readouterr().out)
        np.testing.assert_allclose(answer["q_values"], expected.q_values(table), atol=1e-5)
        assert answer["actions"] == expected.predict(table).tolist()
    header, *rows = csv.reader((tmp_path / "choices.csv").read_text().splitlines())
    assert header == ["run", "t", "action", "q_=1+1", "q_@idle"]
    assert rows[7][:3] == ["'-r1", "1", "'" + answer["actions"][7]]
    np.testing.assert_array_equal(
        pd.read_csv("choices.csv").iloc[:, 3:].round(9), np.round(answer["q_values"], 9)
    )
    assert main(["fit", "agents.tsv.gz", "--step", "t", "--gamma", "0.8", "--out", "p.mf"]) == 2
    assert "--state, --action, --reward" in capsys.readouterr().err
