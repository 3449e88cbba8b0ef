import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.embedding.embedded import fingerprint
from tests import alarms, samples
from tests.fqi import test_levers as levers

LOG = samples.log()
FIT = "--gamma 0.9 --out policy.mf --no-progress"


def test_the_demo_closes_95_percent_of_the_gap(run):
    printed = run("demo herding --json")
    assert "warning:" not in printed.err
    result = json.loads(printed.out)
    value = result["value"]
    assert result["agent_states"] >= 10**7
    assert value["learned"] - value["best_constant"] >= 0.95 * (
        value["optimum"] - value["best_constant"]
    )
    assert list(result["seconds"]) == [
        "simulate",
        "embed",
        "tune",
        "prepare",
        "iterate",
        "evaluate",
    ]


@pytest.mark.parametrize("route", ["", "--backup log"])
def test_the_demo_beats_the_operator_despite_a_delay(run, route):
    printed = run(f"demo --json {route}")
    assert "warning:" not in printed.err
    value = json.loads(printed.out)["value"]
    assert value["optimum"] > value["learned"] > value["operator"] > value["best_constant"]
    if route:  # The log's iteration has no memory.
        assert value["learned"] == value["without_history"]
    else:
        assert value["learned"] > value["without_history"]


def test_the_demo_through_keops(run):
    printed = run("demo herding --n 400 --agents 300 --solver cg --backend keops")
    assert "cg solver, keops products" in printed.out
    assert float(printed.out.split("closes ")[1].split("%")[0]) > 85
    assert "KeOps" not in printed.out
    assert "embed:" in printed.err


def test_a_simulated_file_and_folder_hold_the_simulators_log(run):
    expected = mf.envs.make("herding").sample(150, 40, seed=2)
    for name in ("log.npz", "folder"):
        run(f"simulate herding --n 150 --agents 40 --seed 2 --out {name}")
        assert fingerprint(mf.Transitions.from_chunks(name)) == fingerprint(expected)


def test_simulate_fit_predict(run):
    run("simulate herding --n 150 --agents 40 --seed 2 --out log")
    assert json.loads(run(f"fit log {FIT} --json").out)["data"]["transitions"] == 150
    data = mf.envs.make("herding").sample(150, 40, seed=2)
    expected = mf.MFFQI(0.9).fit(data)
    assert run("predict policy.mf log").out.split() == list(map(str, expected.predict(data.states)))
    found = json.loads(run("predict policy.mf log --json --out choices.npz").out)
    assert_allclose(found["q_values"], expected.q_values(data.states))
    assert np.load("choices.npz")["actions"].tolist() == found["actions"]


@alarms.few_agents
def test_flags_reach_the_library(run, data, probes):
    np.savez_compressed("log.npz", **LOG)
    run(
        f"fit log.npz {FIT} --variant paper --features 16 --inner rbf:1,2 --outer matern52:0.5 --rank none "
        "--ridge 1e-3 --iterations 4 --initial-q 1,2,3 --q-bounds none,3.2 --solver cg --seed 5"
    )
    expected = mf.MFFQI(
        0.9,
        variant="paper",
        features=16,
        inner={"name": "rbf", "lengthscale": [1, 2]},
        outer={"name": "matern52", "lengthscale": 0.5},
        ridge=1e-3,
        iterations=4,
        initial_q=[1, 2, 3],
        q_bounds=(None, 3.2),
        solver="cg",
        seed=5,
    ).fit(data)
    assert_allclose(mf.load("policy.mf").q_values(probes), expected.q_values(probes))


@alarms.few_agents
def test_ragged_weighted_trajectories_in_a_file(run, probes):
    visited = mf.Populations(samples.ragged(90))
    weights, episodes = np.abs(visited.values[:, 0]), np.arange(90) // 30
    steps = {"actions": LOG["actions"], "rewards": LOG["rewards"], "episodes": episodes}
    np.savez(
        "log.npz",
        populations=visited.values,
        populations_offsets=visited.offsets,
        populations_weights=weights,
        **steps,
    )
    run(f"fit log.npz {FIT}")
    weighted = mf.Populations(visited.values, visited.offsets, weights=weights)
    expected = mf.MFFQI(0.9).fit(mf.Transitions.from_trajectories(weighted, **steps))
    assert_allclose(mf.load("policy.mf").q_values(probes), expected.q_values(probes))


def test_labels_are_printed_as_logged_one_to_a_line(run):
    np.savez(
        "log.npz", **LOG | {"actions": np.array(["=A1", "[red]two\nlines", "-up"])[LOG["actions"]]}
    )
    np.save("states.npy", LOG["states"])
    run(f"fit log.npz {FIT} --backup log")
    assert set(run("predict policy.mf states.npy").out.splitlines()) == {
        "=A1",
        "[red]two\\nlines",
        "-up",
    }


def test_an_array_of_the_input_folder_is_not_overwritten(run):
    run("simulate --n 20 --agents 5 --out log")
    assert "would overwrite" in run(f"fit log {FIT} --out log/rewards.npy", status=2).err


def test_shards_are_embedded_fitted_and_predicted(run, data, probes):
    Path("shards").mkdir()
    for start in (0, 50):
        np.savez(f"shards/{start}.npz", **{key: LOG[key][start : start + 50] for key in LOG})
    printed = run("embed shards --out batch.mf --features 32 --inner rbf --seed 4 --json")
    assert json.loads(printed.out)["agent_states"] == 2 * 90 * 40
    run(f"fit batch.mf {FIT} --memory 1e9 --backup log --centers 30")
    batch = mf.embed(data, features=32, inner="rbf", seed=4)
    expected = samples.on_the_log(0.9, centers=30).fit(batch)
    assert_allclose(mf.load("policy.mf").q_values(probes), expected.q_values(probes))
    assert run("predict policy.mf shards").out.split() == list(
        map(str, expected.predict(data.states))
    )
    assert "would overwrite" in run("embed shards --out shards/0.npz", status=2).err
    np.savez("shards/7.npz", **LOG | {"rewards": LOG["rewards"] * np.nan})
    assert "in shards/7.npz, rewards[0] is NaN" in run(f"fit shards {FIT}", status=2).err


def test_a_misspelt_array_is_not_dropped_in_silence(run):
    np.savez("log.npz", **LOG, terminal=np.ones(90))
    assert (
        "'terminal' is ignored; if it is meant as 'terminals'"
        in run("embed log.npz --out b.mf").err
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"fit absent.npz {FIT}", "does not exist"),
        (f"fit cut.npz {FIT}", "truncated"),
        (f"fit empty.npz {FIT}", "truncated"),
        (f"fit table.csv {FIT}", "name its columns with --step"),
        (f"fit objects.npz {FIT}", "Python objects"),
        (f"fit partial.npz {FIT}", "no array named rewards"),
        (f"fit nan.npz {FIT}", "population 0, agent 0, column 0 is NaN"),
        (
            f"fit log.npz {FIT} --outliers drop",
            "outliers is 'drop'; choose one of 'refuse', 'keep'",
        ),
        (f"fit log.npz {FIT} --gamma 1", "gamma is 1.0"),
        (f"fit log.npz {FIT} --ridge small", "ridge is 'small'"),
        (f"fit log.npz {FIT} --out log.npz", "would overwrite"),
        (f"fit log.npz {FIT} --out nowhere/policy.mf", "folder does not exist"),
        ("fit log.npz --out policy.mf", "--gamma"),
        ("predict log.npz log.npz", "not an mf_scale file"),
        ("simulate swarm --out new.npz", "herding"),
        ("simulate --out table.csv", "already holds data"),
        ("simulate --out new.csv", "cannot write .csv"),
        ("simulate --out new.npz --n 1000000 --agents 1000000000", "do not fit in memory"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, line, message):
    np.savez("log.npz", **LOG)
    np.savez("objects.npz", **LOG | {"actions": LOG["actions"].astype(object)})
    np.savez("partial.npz", **{key: LOG[key] for key in LOG if key != "rewards"})
    np.savez("nan.npz", **LOG | {"states": LOG["states"] * np.nan})
    Path("cut.npz").write_bytes(Path("log.npz").read_bytes()[:-200])
    Path("empty.npz").touch()
    Path("table.csv").write_text("step,x\n0,1\n")
    printed = run(line, status=2)
    assert printed.out == ""
    assert len(printed.err.splitlines()) == 1
    assert message in printed.err
    assert not Path("policy.mf").exists()


def test_help_does_not_import_torch():
    script = (
        "import sys; from mf_scale.cli import main; main(['--help']); print('torch' in sys.modules)"
    )
    printed = samples.run_python("-c", script, check=True).stdout
    assert "predict" in printed
    assert printed.endswith("False\n")


def test_an_operators_log_and_the_view_and_pessimism_flags(run):
    run("simulate epidemic --out op.npz --n 100 --agents 400 --explore 0.5 --seed 3")
    data = mf.envs.make("epidemic").sample_trajectories(100, 400, seed=3, explore=0.5)
    assert_array_equal(np.load("op.npz")["episodes"], np.arange(100) // 40)
    run("fit op.npz --gamma 0.5 --out policy.mf --view raw --pessimism 1.5")
    expected = mf.MFFQI(0.5, view="raw", pessimism=1.5).fit(data)
    assert_allclose(
        mf.load("policy.mf").q_values(data.states), expected.q_values(data.states), atol=1e-5
    )


def test_levers_and_a_deadline(run):
    frame = levers.table()
    frame.to_csv("log.csv")
    roles = "--step t --state x --reward gain --action dial,switch"
    run(f"fit log.csv {roles} --action-space 0:10,2 --horizon 3 --gamma 1 --features 16 --out p.mf")
    model = mf.load("p.mf")
    assert (model.horizon, model.action_space[0].high, model.action_space[1].n) == (3, 10, 2)
    expected = model.predict(frame, steps_left=1)
    printed = run("predict p.mf log.csv --steps-left 1").out
    run("predict p.mf log.csv --steps-left 1 --out choices.csv")
    assert_allclose(np.loadtxt(printed.splitlines(), delimiter=","), expected)
    assert_allclose(pd.read_csv("choices.csv")[["dial", "switch"]], expected)
    found = json.loads(run("evaluate p.mf log.csv --horizon 1 --json").out)
    assert "the first step alone" in str(found)
