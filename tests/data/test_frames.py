"""Populations as DataFrames, in the containers that pandas and scikit-learn hand over."""

from collections import deque

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.data.actions import levers_for
from mf_scale.embedding.embedded import unpack
from tests import alarms, sample_table, samples

LOG = samples.log()
STATES, NAMES = LOG["states"], ["load", "price"]
LONG = pd.DataFrame(STATES.reshape(-1, 2), columns=NAMES).assign(site=np.arange(90).repeat(40))
CONTEXT = pd.DataFrame({"heat": np.sin(np.arange(90)), "wind": np.cos(np.arange(90)) * 5})


def frames(array, order=NAMES):
    return [pd.DataFrame(each, columns=NAMES)[order] for each in array]


def transitions(before=NAMES, after=NAMES, rows=slice(None)):
    log = {name: column[rows] for name, column in LOG.items()}
    ends = {"states": before, "next_states": after}
    context = {
        name: CONTEXT[rows].iloc[:, :: 1 if order == NAMES else -1] for name, order in ends.items()
    }
    populations = {
        name: mf.Populations(frames(log[name], ends[name]), context=context[name]) for name in ends
    }
    return mf.Transitions(**log | populations)


def fit(data):
    return mf.MFFQI(0.9, **samples.FIXED).fit(data)


@pytest.fixture(scope="module")
def model():
    return fit(transitions())


def test_a_saved_model_matches_columns_by_name(model, tmp_path):
    model.save(tmp_path / "policy.mf")
    model, expected = mf.load(tmp_path / "policy.mf"), model.q_values(STATES, CONTEXT.to_numpy())
    swapped, context = frames(STATES, NAMES[::-1]), CONTEXT[["wind", "heat"]]
    for given in (
        swapped,
        swapped[:1] + frames(STATES[1:]),
        [each.rename(columns=str.upper) for each in swapped],
        [*map(pa.table, swapped)],
        [each.assign(unused=1.0) for each in swapped],
        mf.Populations(LONG[NAMES[::-1]], np.arange(91) * 40),
    ):
        assert_allclose(model.q_values(given, context), expected, atol=1e-6)
    assert_array_equal(model.decide(swapped, context).action, expected.argmax(axis=1))


def test_every_part_of_a_log_is_matched_by_name(model, tmp_path):
    other, probes = NAMES[::-1], (frames(STATES), CONTEXT)
    chunks = [transitions(rows=slice(45)), transitions(other, NAMES, slice(45, None))]
    mf.embed(
        transitions(after=other), features=16, inner=samples.FIXED["inner"], out=tmp_path / "b.mf"
    )
    for data in (mf.Transitions.from_chunks(lambda: chunks), mf.load(tmp_path / "b.mf")):
        found = fit(data)
        assert_allclose(found.q_values(*probes), model.q_values(*probes), atol=1e-5)
        assert_allclose(found.q_values(frames(STATES, other), CONTEXT), found.q_values(*probes))


@alarms.unsteady_refits
def test_an_evaluation_matches_columns_by_name(model):
    swapped = mf.evaluate(model, transitions(NAMES[::-1], NAMES[::-1]))
    assert swapped.value == pytest.approx(mf.evaluate(model, transitions()).value, rel=1e-5)


def test_the_regression_and_the_embedding_match_columns_by_name():
    regression = mf.DistributionRidge(**samples.KERNELS).fit(frames(STATES), LOG["rewards"])
    for method in (regression.predict, mf.MeanEmbedding(16).fit(frames(STATES)).transform):
        assert_allclose(method(frames(STATES, NAMES[::-1])), method(STATES), atol=1e-6)


@alarms.no_signal
@alarms.rare_actions
def test_a_tables_model_matches_frames_by_name():
    table = sample_table.frame()
    model, groups = sample_table.fit(sample_table.read(table)), table.groupby(["run", "t"])
    for given in (groups, mf.Populations(groups[["y", "x"]])):
        assert_allclose(model.q_values(given), model.q_values(table), atol=1e-6)


def test_masks_are_matched_to_the_actions_by_name(model):
    allowed = pd.DataFrame({2: [True] * 90, 0: False, 1: False})
    assert (model.predict(mf.Populations(STATES, context=CONTEXT, allowed=allowed)) == 2).all()
    taken = pd.get_dummies(LOG["actions"])
    data = mf.Transitions(**LOG | {"states": mf.Populations(STATES, allowed=taken[[2, 0, 1]])})
    assert_array_equal(data.states.allowed, taken)


def test_other_names_are_never_matched_silently(model):
    def renamed(*names):
        return [each.set_axis(names, axis=1) for each in frames(STATES)]

    with pytest.raises(mf.InputError, match=r"\['price', 'demand'\], where \['load', 'price'\]"):
        model.predict(renamed("price", "demand"), CONTEXT)
    other, embedding = renamed("demand", "cost"), mf.MeanEmbedding(8).fit(frames(STATES))
    log = LOG | {"states": frames(STATES), "next_states": frames(STATES)}
    new = mf.Transitions(**LOG | {"states": other})
    for call in (
        lambda: model.q_values(other, CONTEXT),
        lambda: model.controller().step(frames(STATES), CONTEXT.add_suffix("_now")),
        lambda: embedding.transform(other),
        lambda: mf.Populations(frames(STATES) + other),
        lambda: mf.Transitions(**log | {"next_states": other}),
        lambda: mf.AgentTransitions(frames(STATES), np.zeros((90, 40)), LOG["rewards"], other),
        lambda: mf.concat([mf.Transitions(**log), new]),
        lambda: mf.embed(new, like=mf.embed(mf.Transitions(**log), features=8)),
        lambda: mf.embed(mf.Transitions.from_chunks(lambda: [log, new]), features=8),
        lambda: mf.mmd(frames(STATES)[0], other[1]),
    ):
        with pytest.raises(mf.InputError, match="same names, or give an array"):
            call()
    assert_allclose(*(model.q_values(each, CONTEXT) for each in (renamed(0, 1), STATES)), atol=1e-6)


@pytest.mark.parametrize("labels", [["cool", "heat", "reheat"], [0, 1, 2], [1.0, 2.5, 10.0]])
@pytest.mark.parametrize("spelling", ["{}", "can_{}", "May {} now"])
def test_masks_name_their_actions_among_other_words(labels, spelling):
    taken = np.eye(3, dtype=bool)[LOG["actions"]]
    names = [spelling.format(str(each).removesuffix(".0")) for each in labels]
    states = mf.Populations(STATES, allowed=pd.DataFrame(taken, columns=names).iloc[:, ::-1])
    data = mf.Transitions(**LOG | {"states": states, "actions": np.array(labels)[LOG["actions"]]})
    assert_array_equal(data.states.allowed, taken)


def test_masks_that_name_other_actions_are_refused():
    allowed = pd.DataFrame(True, range(90), ["can_cool", "can_wait", "can_warm"])
    actions = np.array(["cool", "heat", "idle"])[LOG["actions"]]
    with pytest.raises(mf.InputError, match=r"allowed of states has .*'heat', 'idle'\] are"):
        mf.Transitions(
            **LOG | {"states": mf.Populations(STATES, allowed=allowed), "actions": actions}
        )


def test_a_chunk_of_chunks_is_put_in_order_once():
    inner = [transitions(rows=slice(45)), transitions(NAMES[::-1], NAMES[::-1], slice(45, None))]
    data = mf.Transitions.from_chunks(lambda: [mf.Transitions.from_chunks(lambda: inner)])
    store, steps = unpack(data)
    assert_array_equal(store.context[steps.state], CONTEXT)


def test_levers_are_matched_by_position_only_if_they_have_no_names():
    def steps(*names):
        rows = np.c_[LOG["actions"], LOG["actions"] % 2]
        return mf.Transitions(**LOG | {"actions": pd.DataFrame(rows, columns=names)})._steps

    levers = levers_for(steps("fan", "valve"), None)
    levers._require_same(steps(0, 1))
    with pytest.raises(mf.InputError, match=r"levers are \['tap', 'blower'\]"):
        levers._require_same(steps("tap", "blower"))


def boxed(items):
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item
    return array


CONTAINERS = {
    "a Series of arrays": lambda: pd.Series(list(STATES), index=range(90, 0, -1)),
    "a Series of frames": lambda: pd.Series(boxed(frames(STATES))),
    "a Series of lists": lambda: pd.Series(STATES.tolist()),
    "one column": lambda: pd.DataFrame({"sample": list(STATES)}),
    "an object column": lambda: boxed(STATES)[:, None],
    "a groupby": lambda: LONG.groupby("site"),
    "a groupby's columns": lambda: LONG.groupby(["site"])[NAMES],
    "a groupby of a Series": lambda: LONG.rename(columns={"load": "shape"}).groupby(LONG.site),
    "its pairs": lambda: list(LONG.set_index("site").groupby(level=0)),
    "a dict": lambda: dict(enumerate(frames(STATES))),
    "its values": lambda: dict(enumerate(STATES)).values(),
    "a generator": lambda: (each for each in STATES),
    "a deque": lambda: deque(STATES),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(make):
    assert_array_equal(mf.Populations(make()).values, STATES.reshape(-1, 2))
    embedding = mf.MeanEmbedding(8)
    assert_allclose(embedding.fit_transform(make()), embedding.fit_transform(STATES), atol=1e-6)


def test_targets_in_another_order_than_the_groups_are_refused():
    named = LONG.assign(site=LONG.site.map("s{}".format))
    y = pd.Series(LOG["rewards"], index=named.site.unique())
    with pytest.raises(mf.InputError, match="y is not in the order"):
        mf.DistributionRidge().fit(named.groupby("site"), y)
    model = mf.DistributionRidge().fit(named.groupby("site"), y.sort_index())
    assert model.score(STATES, y) > 0.9


def test_numbered_columns_are_matched_by_number():
    numbered = [*map(pd.DataFrame, STATES)]
    embedding = mf.MeanEmbedding(8).fit(numbered)
    for given in ([each[[1, 0]] for each in numbered], frames(STATES)):
        assert_allclose(embedding.transform(given), embedding.transform(STATES), atol=1e-6)


def test_a_groupby_of_one_column():
    assert_array_equal(mf.Populations(LONG.groupby("site").load).values, LONG[["load"]])


def test_the_error_for_a_matrix_names_the_usual_remedy():
    with pytest.raises(
        mf.InputError, match=r"populations\[:, None\] for 90 populations of one agent"
    ):
        mf.DistributionRidge().fit(STATES[:, 0], LOG["rewards"])


def test_a_chunk_given_twice_is_named(tmp_path):
    np.savez(path := tmp_path / "log.npz", **LOG)
    with pytest.warns(mf.DataWarning, match=r"chunk 1 \(.*log\.npz\) repeats chunk 0"):
        mf.Transitions.from_chunks(lambda: [path, path])


def test_chunks_that_each_lack_an_action_keep_their_named_masks():
    def chunk(lacking):
        log = {name: column[LOG["actions"] != lacking] for name, column in LOG.items()}
        allowed = pd.DataFrame({f"can_{'abc'[k]}": log["actions"] == k for k in (2, 0, 1)})
        states = mf.Populations(log["states"], allowed=allowed)
        return log | {"states": states, "actions": np.array([*"abc"])[log["actions"]]}

    data = mf.Transitions.from_chunks(lambda: [chunk(2), chunk(0)])
    assert_array_equal(data._store.allowed[data._steps.state], np.eye(3)[data._steps.action])
