"""Context and masks reach the population that they are about."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from mf_scale.cli import main
from tests import alarms
from tests.sample_table import fit, frame, populations, read, steps_of

TABLE = frame(runs=6).eval("temp = sin(7 * run + t)").assign(heat_ok=True, idle_ok=True)
TABLE["gain"] += 9 * (TABLE.act == "heat") + TABLE.temp
TABLE["zone"] = np.resize(["1.1", "1.10", "NA", "EU"], len(TABLE))
MASKS = {"heat": "heat_ok", "idle": "idle_ok"}
RUN = TABLE[TABLE.run == 0]
AGENTS, STEPS = RUN[["run", "t", "x", "y"]], steps_of(RUN)[["run", "t", "temp"]]
ONE = RUN[RUN.t == 3]


@pytest.fixture(scope="module")
def model():
    return fit(read(TABLE, context="temp", allowed=MASKS))


def test_context_is_matched_by_step(model):
    expected, by_step = model.q_values(RUN), STEPS.set_index("t").temp[::-1]
    assert np.abs(expected - model.q_values(AGENTS, STEPS.temp.to_numpy()[::-1])).max() > 0.01
    halves = [AGENTS[AGENTS.t < 3], AGENTS[AGENTS.t >= 3]]
    for agents in (AGENTS, halves):
        for context in (
            STEPS[::-1],
            [STEPS[3:], STEPS[:3]],
            by_step,
            by_step.rename(None),
            {"temp": by_step},
            STEPS[["temp"]],
            STEPS.temp.tolist(),
        ):
            np.testing.assert_allclose(model.q_values(agents, context), expected, atol=1e-5)
    for context in ({"t": 3, "temp": STEPS.temp[3]}, STEPS.iloc[3], STEPS):
        found = model.q_values(AGENTS[AGENTS.t == 3], context)
        np.testing.assert_allclose(found, expected[3:4], atol=1e-5)


def test_context_without_steps_is_matched_by_episode(model):
    agents, steps = TABLE.drop(columns="temp"), steps_of(TABLE)[["run", "temp"]]
    reordered = steps.sort_values("run", ascending=False, kind="stable")
    np.testing.assert_allclose(model.q_values(agents, reordered), model.q_values(TABLE), atol=1e-5)
    found = model.q_values(agents, {"run": range(5, -1, -1), "temp": np.arange(5, -1, -1) / 6})
    np.testing.assert_allclose(found, model.q_values(TABLE.eval("temp = run / 6")), atol=1e-5)


def test_a_step_that_is_context_too():
    model = fit(read(TABLE, context=["temp", "t"]))
    np.testing.assert_allclose(model.q_values(AGENTS, STEPS[::-1]), model.q_values(RUN), atol=1e-5)
    array = steps_of(TABLE)[["temp", "t"]].to_numpy()
    found = model.q_values(TABLE.drop(columns="temp"), array)
    np.testing.assert_allclose(found, model.q_values(TABLE), atol=1e-5)


@pytest.mark.parametrize(
    ("agents", "context", "message"),
    [
        (RUN.rename(columns={"run": "runs"}), None, "no column 'run', but has 'runs'"),
        (RUN.rename(columns={"t": "tt"}), None, "no column 't', but has 'tt'"),
        (AGENTS, STEPS.rename(columns={"t": "t_no"}), "no column 't', but has 't_no'"),
        (AGENTS, STEPS.rename(columns={"t": "tick"})[::-1], "'tick' counts them otherwise"),
        (AGENTS, STEPS.temp[::-1], "index of context holds the steps"),
        (AGENTS, STEPS[["temp"]][:4], "4 rows, but there are 6 populations"),
        (RUN, {"tmep": 3}, "no column 'temp'"),
    ],
)
def test_doubtful_keys_are_refused(model, agents, context, message):
    with pytest.raises(mf.InputError, match=message):
        model.q_values(agents, context)


def test_only_some_keys_warn(model):
    with pytest.warns(mf.DataWarning, match="no column 'run', so all rows with the same 't'"):
        assert len(model.predict(TABLE.drop(columns="run"), {"temp": 0})) == 6


def test_masks_are_matched_by_action(model):
    assert model.predict(ONE) == ["heat"]
    for allowed in (
        pd.DataFrame({"idle": [True], "heat": [False]}),
        pd.Series({"idle": True, "heat": False}),
        pd.DataFrame([[False, True]]),
        {"heat_ok": False},
    ):
        assert model.predict(ONE, allowed=allowed) == ["idle"]
        assert model.decide(ONE, allowed=allowed).action == ["idle"]
    with pytest.raises(mf.InputError, match="allowed has a column 'haet'"):
        model.predict(ONE, allowed={"haet": False})
    for agents in (ONE, populations(ONE), [ONE, ONE]):
        assert set(model.predict(agents, {"temp": 0, "heat_ok": False})) == {"idle"}


@pytest.mark.filterwarnings("ignore:allowed names")
@pytest.mark.parametrize("allowed", [MASKS, "listed"])
def test_masks_of_a_log_with_other_actions(model, allowed):
    other = RUN.replace({"heat": "zap"}).assign(heat_ok=RUN.t % 2 == 0)
    other["listed"] = other.heat_ok.map({True: "heat|idle|zap", False: "idle|zap"})
    states = read(other, context="temp", allowed=allowed).states
    assert model.predict(states).tolist() == ["heat", "idle", "heat", "idle", "heat"]
    assert model.predict(states[[1, 2]]).tolist() == ["idle", "heat"]
    with pytest.raises(mf.InputError, match="read without the masks"):
        model.predict(read(other, context="temp").states)


@alarms.empty_rows
def test_categories_match_between_formats(tmp_path):
    TABLE.to_csv(path := tmp_path / "log.csv")
    for source in (TABLE, path):
        data = read(source, state="zone", categorical="zone")
        model = fit(data)
        # The reward does not depend on the zone.
        assert "The populations explain only" in " ".join(model.summary()["warnings"])
        np.testing.assert_allclose(model.q_values(path), model.q_values(TABLE), atol=1e-5)


def test_the_commands_refuse_at_once(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("policy.mf")
    for line, message in (
        ("evaluate policy.mf log.csv --state xx,y", "--state leaves out 'x'"),
        ("predict policy.mf log.csv --out choices.parquet", ".csv, .tsv or .npz"),
    ):
        assert main(line.split()) == 2
        assert message in capsys.readouterr().err
