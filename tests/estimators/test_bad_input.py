import gpytorch
import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError

import mf_scale as mf
from tests import samples

LOG = samples.log(count=6, agents=4)
STATES = LOG["states"]


def spoiled(array, index, value):
    copy = np.array(array, dtype=float)
    copy[index] = value
    return copy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"states": spoiled(STATES, (2, 3, 1), np.nan)},
            "states: population 2, agent 3, column 1 is NaN",
        ),
        (
            {"next_states": torch.tensor(spoiled(STATES, 5, np.inf))},
            "next_states: population 5.*infinite",
        ),
        ({"states": [*STATES[:5], np.empty((0, 2))]}, "population 5 is empty"),
        ({"states": [*STATES[:5], []]}, "population 5 is empty"),
        ({"states": STATES[:, :0]}, "population 0 is empty"),
        ({"states": STATES[:0]}, "states is empty"),
        ({"states": STATES[:, :, :0]}, "no columns"),
        ({"states": STATES[:, :, 0]}, r"states\[None\].*states\[:, :, None\]"),
        ({"states": [*STATES[:5], np.ones((2, 3))]}, r"states\[5\] has 3 columns"),
        ({"states": STATES.astype(str)}, "real numbers"),
        ({"states": STATES + 1j}, "real numbers"),
        ({"states": np.ma.masked_less(STATES, 0)}, "masked"),
        ({"states": None}, "states is of type NoneType"),
        ({"next_states": STATES[:, :, :1]}, "states has 2 and next_states has 1"),
        ({"next_states": STATES[:5]}, "next_states has 5 populations, but states has 6"),
        ({"states": mf.Populations(STATES, context=np.ones(6))}, "context columns"),
        ({"states": mf.Populations(STATES, allowed=np.ones((6, 9)))}, "allowed has 9 columns"),
        (
            {"states": mf.Populations(STATES, allowed=[[1, 0]] * 6), "actions": [0, 1] * 3},
            "transition 1 took action 1",
        ),
        ({"rewards": spoiled(LOG["rewards"], 4, np.nan)}, r"rewards\[4\] is NaN"),
        ({"rewards": spoiled(LOG["rewards"], 1, -np.inf)}, r"rewards\[1\] is infinite"),
        ({"rewards": [1, 2]}, "rewards has shape .*6 transitions"),
        ({"actions": [0, 1]}, "actions has shape .*6 transitions"),
        ({"actions": np.ones((6, 2, 2))}, "one label per row"),
        ({"actions": [0, 1, "1", 0, 0, 0]}, r"actions\[2\] is '1'"),
        ({"actions": ["a", "b", "a", None, "a", "a"]}, r"actions\[3\] is missing"),
        ({"actions": spoiled(np.zeros(6), 2, np.nan)}, r"actions\[2\] is missing"),
        ({"terminals": [0, 0, 2, 0, 0, 0]}, r"terminals\[2\] is 2"),
        ({"actions": np.ma.masked_equal([0, 1, 9, 0, 0, 0], 9)}, r"actions\[2\] is missing"),
        ({"actions": [2**63 + 1, 2**63 + 2, -1] * 2}, "NumPy would alter"),
        ({"states": list(mf.Populations(STATES))}, "list of Populations"),
        ({"terminals": [True]}, "terminals has shape"),
        ({"episodes": [1]}, "episodes has shape"),
    ],
)
def test_transitions(changes, message):
    with pytest.raises(mf.InputError, match=message):
        mf.Transitions(**LOG | changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offsets": [0, 2, 2, 5]}, "population 1 is empty"),
        ({"offsets": [0, 4, 2, 5]}, "must rise"),
        ({"offsets": [0, 2, 4]}, "end at the number of agents, 5"),
        ({"offsets": [0.0, 2.5, 5.0]}, "integers"),
        ({"weights": [1, 1, -1, 1, 1]}, "negative for agent 2"),
        ({"weights": [0, 0, 1, 1, 1]}, "all zero in population 0"),
        ({"weights": [1, np.nan, 1, 1, 1]}, r"weights\[1\] is NaN"),
        ({"weights": [1, 1]}, "one entry for each agent"),
        ({"weights": [np.ones(3), np.ones(2)]}, "one entry for each agent"),
        ({"context": [1, 2, 3]}, "one row per population"),
        ({"context": [1, np.inf]}, "context.*infinite"),
    ],
)
def test_populations(arguments, message):
    with pytest.raises(mf.InputError, match=message):
        mf.Populations(np.ones((5, 2)), **{"offsets": [0, 2, 5]} | arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"actions": [0, 0, None] * 2, "rewards": [0, 0, 100] * 2, "terminals": [0, 0, 1] * 2},
            r"rewards\[2\] is 100.*no action",
        ),
        ({"episodes": range(6)}, "no episode has two steps"),
        ({"actions": [0] * 5}, r"one per population \(6\) or one per transition \(4\)"),
        ({"rewards": [0, 0, 0, np.nan, 0, 0]}, r"rewards\[3\] is NaN"),
        ({"actions": [0, 0, 0, 0, None, 0]}, r"actions\[4\] is missing"),
    ],
)
def test_trajectories(changes, message):
    arguments = {"actions": [0] * 6, "rewards": [0] * 6, "episodes": [0, 0, 0, 1, 1, 1]}
    with pytest.raises(mf.InputError, match=message):
        mf.Transitions.from_trajectories(STATES, **arguments | changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("gamma", value) for value in (1, -0.1, np.nan, "0.9", None)),
        *(("features", value) for value in (0, 7, 2.5, 2**30)),
        *(("inner", value) for value in ("linear", 3, {"name": "rbf", "lengthscale": [1, 2, 3]})),
        ("inner", {"name": "rbf", "lengthscale": -1}),
        ("inner", {"name": "rbf", "sigma": 1}),
        ("inner", gpytorch.kernels.RBFKernel(active_dims=[0])),
        ("outer", gpytorch.kernels.PeriodicKernel()),
        ("outer", {"name": "rbf", "lengthscale": [1, 2, 3]}),
        ("variant", "papers"),
        ("rank", 0),
        ("view", "shape"),
        ("pessimism", -1),
        ("pessimism", np.nan),
        ("pessimism", True),
        ("ridge", 0),
        ("ridge", np.inf),
        ("iterations", 0),
        ("tol", -1),
        ("initial_q", np.nan),
        ("initial_q", np.ones(50)),
        ("q_bounds", (1, 0)),
        ("q_bounds", 5),
        ("solver", "lu"),
        ("backend", "jax"),
        ("device", "cuda:99"),
        ("device", "abacus"),
        ("dtype", torch.float16),
        ("memory", "lots"),
        ("memory", "1kB"),
        ("seed", -1),
    ],
    ids=lambda value: " ".join(str(value).split())[:30],
)
def test_options(name, value):
    with pytest.raises(mf.InputError, match=name):
        mf.MFFQI(**{name: value}).fit(mf.Transitions(**LOG))


@pytest.mark.parametrize("unit", [1e-170, 1e160])
def test_rewards_whose_squares_leave_float64(unit):
    with pytest.raises(mf.InputError, match="rescale"):
        mf.MFFQI().fit(mf.Transitions(**LOG | {"rewards": unit * LOG["rewards"]}))


def test_stated_limits():
    states = np.zeros((40_001, 1, 1))
    with pytest.raises(mf.InputError, match="limit is 256"):
        mf.MFFQI().fit(mf.Transitions(states, np.arange(40_001), states.ravel(), states))
    with pytest.raises(mf.InputError, match="at most 40,000 rows"):
        mf.DistributionRidge(solver="direct").fit(states, states.ravel())


def test_a_mapped_file_is_checked_as_it_is_embedded(tmp_path):
    np.save(tmp_path / "next.npy", spoiled(STATES, (4, 1, 0), np.nan))
    mapped = np.load(tmp_path / "next.npy", mmap_mode="r")
    for name in ("states", "next_states"):
        data = mf.Transitions(**LOG | {name: mapped})
        with pytest.raises(mf.InputError, match=f"^{name}: population 4, agent 1, column 0 is NaN"):
            mf.embed(data)


def test_prediction(model):
    with pytest.raises(mf.InputError, match="has 1 columns, but the model was fitted on 2"):
        model.predict(STATES[:, :, :1])
    with pytest.raises(mf.InputError, match="population 3, agent 0, column 0 is NaN"):
        model.q_values(spoiled(STATES, 3, np.nan))
    with pytest.raises(mf.InputError, match=r"allowed\[1\] forbids every action"):
        model.predict(STATES[:2], allowed=[[1, 0, 0], [0, 0, 0]])
    with pytest.raises(mf.InputError, match="allowed has 2 columns"):
        model.predict(STATES[:1], allowed=[[1, 1]])


def test_wrong_kinds_of_data(data):
    with pytest.raises(mf.InputError, match=r"mf\.Transitions"):
        mf.MFFQI().fit(STATES)
    with pytest.raises(mf.InputError, match="features differs"):
        mf.MFFQI(features=32).fit(mf.embed(data, features=16))
    with pytest.raises(mf.InputError, match="inner differs"):
        mf.MFFQI(inner="rbf").fit(mf.embed(data, features=16))
    with pytest.raises(mf.InputError, match=r"y\[2\] is NaN"):
        mf.DistributionRidge().fit(STATES, spoiled(np.ones(6), 2, np.nan))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("MFFQI", "predict"),
        ("MFFQI", "q_values"),
        ("MFFQI", "save"),
        ("DistributionRidge", "predict"),
        ("MeanEmbedding", "transform"),
    ],
)
def test_an_unfitted_model(kind, method):
    with pytest.raises(mf.InputError, match="not fitted") as caught:
        getattr(getattr(mf, kind)(), method)(STATES)
    assert isinstance(caught.value, NotFittedError)
