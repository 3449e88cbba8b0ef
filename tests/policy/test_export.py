"""The ONNX graph, run by onnxruntime, against `predict`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.cli import main
from tests import alarms, remembering, sample_table, samples
from tests.fqi import test_levers as levers


def new_episode(session):
    shape = next(each.shape for each in session.get_inputs() if each.name == "state")
    return {"state": np.zeros(shape), "taken": [-1]}


def loaded(path):
    """onnxruntime 1.22 to 1.24 may fail to load a float64 MatMul."""
    assert "MatMul" not in {node.op_type for node in onnx.load(path).graph.node}
    return onnxruntime.InferenceSession(path)


def test_the_graph_of_a_latent_view_takes_any_number_of_agents(tmp_path):
    env = mf.envs.make("polarisation")
    model = mf.MFFQI(0.9, features=64).fit(env.sample(400, 200))
    assert model.settings_["view"] == "latent"
    model.save(tmp_path / "policy.mf")
    assert (
        main(["export", str(tmp_path / "policy.mf"), "--out", str(tmp_path / "policy.onnx")]) == 0
    )
    session = loaded(tmp_path / "policy.onnx")
    for seed, count in enumerate([1, 2, 50, 5000]):
        agents = env.sample(1, count, seed).states.values
        q, action = session.run(None, {"agents": agents})
        assert_allclose(q, model.q_values([agents])[0], atol=1e-4)
        assert model.actions_[action] == model.predict([agents])[0]
    assert session.run(["action"], {"agents": np.nan * agents}) == [-1]
    assert session.run(["action"], {"agents": agents[:0]}) == [-1]
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()


@alarms.few_agents
@alarms.rare_actions
def test_the_graph_of_a_table_has_its_gaps_context_masks_and_weights(tmp_path):
    frame = sample_table.frame()
    frame = frame.assign(
        x=frame.x + 1e9,
        y=frame.y.where(frame.index % 7 > 0),
        price=frame.t % 3,
        kind=np.where(frame.y > 0, "up", "down"),
        w=1.0 + frame.index % 2,
        may=(frame.act == "heat") | (frame.t % 2 == 0),
    )
    extras = {"context": "price", "weight": "w", "size": True, "allowed": {"heat": "may"}}
    data = mf.read_table(frame, **sample_table.COLUMNS | {"state": ["x", "y", "kind"]}, **extras)
    model = mf.MFFQI(0.5, features=16, view="denoised").fit(data)
    model.export(tmp_path / "policy.onnx")
    session = loaded(tmp_path / "policy.onnx")
    known = {
        key: json.loads(each) for key, each in session.get_modelmeta().custom_metadata_map.items()
    }
    assert known == {
        "columns": ["x", "y", "kind"],
        "categories": {"kind": ["down", "up"]},
        "context": ["price"],
        "actions": model.actions_.tolist(),
        "levers": None,
        "allowed": model.actions_.tolist(),
    }
    expected = zip(model.q_values(frame), model.predict(frame), strict=True)
    for (_, rows), (values, label) in zip(frame.groupby(["run", "t"]), expected, strict=True):
        inputs = {
            "agents": np.c_[rows[["x", "y"]], rows.kind == "up"],
            "context": rows.price.to_numpy(float)[:1],
            "allowed": (model.actions_ != "heat") | rows.may.iloc[0],
            "weights": rows.w.to_numpy(),
        }
        q, action = session.run(None, inputs)
        assert_allclose(q, values, atol=1e-4)
        assert known["actions"][action] == label
    assert session.run(["action"], inputs | {"allowed": ~np.ones_like(inputs["allowed"])}) == [-1]
    weights = inputs["weights"]
    for wrong in (np.r_[-1e-9, weights[1:]], -weights, 0 * weights, np.r_[np.nan, weights[1:]]):
        assert session.run(["action"], inputs | {"weights": wrong}) == [-1]
    no_agent = {
        "agents": np.vstack([inputs["agents"], [np.nan] * 3]),
        "weights": np.r_[weights, np.nan],
    }
    assert_allclose(session.run(["q"], inputs | no_agent)[0], q)


def test_the_graph_of_levers_takes_their_masks_and_the_steps_left(tmp_path):
    roles = {"step": "t", "state": "x", "reward": "gain", "action": ["dial", "switch"]}
    data = mf.read_table(
        levers.table(), **roles, allowed={"switch=1": "may"}, allowed_binds="policy"
    )
    model = mf.MFFQI(1, horizon=3, features=16, backup="log").fit(data)
    model.export(tmp_path / "policy.onnx")
    session = loaded(tmp_path / "policy.onnx")
    agents = np.full((2, 1), 0.5, np.float32)
    for left, may in [(1, True), (3, True), (2, False)]:
        inputs = {
            "agents": agents,
            "allowed": np.array([True, may]),
            "steps_left": np.array([left]),
        }
        q, action = session.run(None, inputs)
        assert_allclose(q, model.q_values([agents], steps_left=left)[0], atol=1e-4)
        expected = model.predict([agents], allowed=[[True, may]], steps_left=left)
        assert_allclose(model.actions_[action], [expected[0, 0], may])
    assert session.run(["action"], inputs | {"steps_left": np.array([4])}) == [-1]


@alarms.few_agents
@alarms.rare_actions
@alarms.no_signal
def test_what_cannot_be_exported_is_named(tmp_path):
    log = mf.Transitions(**samples.log(count=20, agents=4))
    for options, data, message in (
        ({"features": "exact"}, log, "features='exact'"),
        ({"variant": "deep_sets", "features": 16}, log, "inner='relu'"),
    ):
        with pytest.raises(mf.InputError, match=message):
            mf.MFFQI(0.5, **options).fit(data).export(tmp_path / "policy.onnx")


def test_the_graph_of_a_memory_takes_and_returns_its_state(tmp_path):
    model = remembering.of_table(gamma=1, horizon=3)
    model.save(tmp_path / "policy.mf")
    mf.load(tmp_path / "policy.mf").export(tmp_path / "policy.onnx")
    session, controller = loaded(tmp_path / "policy.onnx"), model.controller()
    state = new_episode(session)["state"]
    for agents, taken, left in zip(samples.ragged(4), [1, 0, -1, 1], [3, 3, 3, 2], strict=True):
        padded = np.vstack([agents, [np.nan, np.nan]]).astype(np.float32)
        inputs = {"agents": padded, "steps_left": [left], "state": state, "taken": [taken]}
        for wrong in ({"taken": [2]}, {"taken": [-2]}, {"agents": np.inf * padded}):
            action, same = session.run(["action", "next_state"], inputs | wrong)
            assert action == -1
            assert (same == state).all()
        q, action, state = session.run(None, inputs)
        label = [*model.actions_, None][taken]
        expected = controller.decide([agents], taken=[label], steps_left=left)
        assert model.actions_[action] == expected.action[0]
        assert_allclose(np.ptp(q), expected.margin[0], atol=1e-4)
