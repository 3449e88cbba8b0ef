"""Selecting from logs, giving them new rewards or rules, and joining them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.cli import main
from mf_scale.embedding.embedded import unpack
from tests import alarms, sample_table, samples

LOG = samples.log(count=120, agents=30) | {"episodes": np.array([*"abc"]).repeat(40)}
PROBES = samples.gaussians(6, 30, seed=99)
EMBEDDING = {"features": 16, "inner": {"name": "rbf", "lengthscale": 2.0}, "dtype": "float64"}
# With these, Q does not depend on the scaling that an embedding takes from its log.
FIXED = {"outer": {"name": "rbf", "lengthscale": 0.5}, "ridge": 1e-3, "pessimism": 0, "tol": 1e-6}


def part(rows, **changes):
    return mf.Transitions(**{key: value[rows] for key, value in (LOG | changes).items()})


def q_of(data):
    options = {} if isinstance(data, mf.Embedded) else EMBEDDING
    return samples.on_the_log(0.5, **FIXED, **options).fit(data).q_values(PROBES)


def test_rows_of_a_log_are_the_log_of_those_rows():
    rows = np.random.default_rng(0).permutation(120)[:70]
    chosen = part(slice(None))[rows]
    assert_array_equal(chosen.episodes, LOG["episodes"][rows])
    assert_array_equal(chosen.next_states.values, LOG["next_states"][rows].reshape(70 * 30, -1))
    assert_allclose(q_of(chosen), q_of(part(rows)), atol=1e-5)


@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: mf.embed(data, **EMBEDDING)])
def test_new_rewards_give_the_fit_of_a_log_that_had_them(prepare):
    data, rewards = prepare(part(slice(None))), LOG["actions"] - LOG["rewards"]
    assert_allclose(
        q_of(data.with_rewards(rewards)), q_of(part(slice(None), rewards=rewards)), atol=1e-5
    )
    assert_array_equal(data.rewards, LOG["rewards"])
    with pytest.raises(AttributeError, match="with_rewards"):
        data.rewards = rewards
    with pytest.raises(mf.InputError, match="120 transitions"):
        data.with_rewards(rewards[1:])


@pytest.mark.parametrize("form", ["transitions", "chunks", "batches", "files"])
def test_a_joined_log_fits_as_the_whole_does(form, tmp_path):
    # The first part lacks an action, and the parts share their episodes' labels.
    rows = np.flatnonzero(LOG["actions"] > 0), np.flatnonzero(LOG["actions"] == 0)
    first, second = map(part, rows)
    if form == "chunks":
        second = mf.Transitions.from_chunks(lambda: [part(rows[1])])
    elif form != "transitions":
        first = mf.embed(first, **EMBEDDING, out=tmp_path / "a.mf" if form == "files" else None)
        second = mf.embed(second, like=first)
    joined, order = mf.concat([first, second]), np.concatenate(rows)
    assert_array_equal(joined.actions, LOG["actions"][order])
    assert_array_equal(joined.episodes, order // 40 + 3 * (LOG["actions"][order] == 0))
    assert_allclose(q_of(joined), q_of(part(order)), atol=1e-4)
    if form == "transitions":
        assert_array_equal(joined[::-1].states.values, part(order[::-1]).states.values)


def test_a_joined_batch_has_the_noise_of_its_parts():
    many = mf.embed(mf.Transitions(**samples.log(count=30, agents=200)), features=16)
    few = mf.embed(mf.Transitions(**samples.log(count=90, agents=10)), like=many)
    noises = [
        unpack(each)[0].noise.joint_covariance() for each in (many, few, mf.concat([many, few]))
    ]
    assert_allclose(noises[2], (noises[0] + 3 * noises[1]) / 4, atol=1e-6)


@alarms.few_agents
@alarms.rare_actions
def test_a_new_table_is_embedded_by_the_models_names():
    frame = sample_table.frame()
    model = mf.MFFQI(0.5, **samples.FIXED).fit(mf.read_table(frame, **sample_table.COLUMNS))
    swapped = sample_table.COLUMNS | {"state": sample_table.COLUMNS["state"][::-1]}
    batches = [
        mf.embed(mf.read_table(frame, **each), like=model)
        for each in (sample_table.COLUMNS, swapped)
    ]
    assert_allclose(*(unpack(each)[0].embeddings for each in batches), atol=1e-6)


def test_logs_that_do_not_belong_together_are_refused(tmp_path):
    first, second = part(slice(60)), part(slice(60, None))
    batch = mf.embed(first, features=16)
    mf.embed(second, like=batch, checkpoint=tmp_path)
    for call, message in (
        (lambda: mf.concat([batch, mf.embed(second, features=16)]), r"like=logs\[0\]"),
        (lambda: mf.concat([batch, second]), "a list of Transitions, or"),
        (lambda: mf.concat([first, mf.Transitions(**samples.log())]), "has no episodes"),
        (lambda: mf.embed(second, like=batch, features=32), "leave those out"),
        (
            lambda: mf.embed(second, like=mf.embed(second, features=16), checkpoint=tmp_path),
            "in like",
        ),
    ):
        with pytest.raises(mf.InputError, match=message):
            call()


def test_a_log_grows_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("log.npz", **LOG)
    for line in (
        "embed log.npz --features 16 --out old.mf",
        "embed log.npz --like old.mf --out new.mf",
        "concat old.mf new.mf --out both.mf",
    ):
        assert main(line.split()) == 0
    assert_array_equal(mf.load("both.mf").episodes, np.arange(240) // 40)


@alarms.few_agents
@alarms.rare_actions
def test_a_table_may_break_a_rule_that_binds_only_the_policy():
    frame = sample_table.frame().assign(may=lambda table: table.t % 2)
    names = sample_table.COLUMNS | {"allowed": {"heat": "may"}}
    with pytest.raises(mf.InputError, match="allowed_binds='policy'"):
        mf.read_table(frame, **names)
    data = mf.read_table(frame, **names, allowed_binds="policy")
    model = mf.MFFQI(0, **samples.FIXED, pessimism=0).fit(data.with_rewards(data.actions == "heat"))
    assert_array_equal(model.predict(frame) == "heat", frame.groupby(["run", "t"]).may.first())


def joined_masks(first, second, is_embedded):
    """Those of the first log's states and next states, once it is joined to the second."""
    if is_embedded:
        first = mf.embed(first, features=8)
        second = mf.embed(second, like=first)
    source, steps = unpack(mf.concat([first, second])[: len(first)])
    return source.allowed[steps.state], source.allowed[steps.next_state]


@pytest.mark.parametrize("is_embedded", [False, True])
def test_an_action_that_a_logs_masks_never_had_stays_forbidden(is_embedded):
    actions = np.where(LOG["actions"] > 0, 2, 0)
    allowed = np.c_[np.ones(120, bool), actions == 2]
    masked = {"states": mf.Populations(LOG["states"], allowed=allowed), "actions": actions}
    before, after = joined_masks(part(slice(None), **masked), part(slice(None)), is_embedded)
    assert_array_equal(before, np.insert(allowed, 1, False, axis=1))
    assert (after == [True, False, True]).all()


@pytest.mark.parametrize("is_embedded", [False, True])
@pytest.mark.parametrize(
    ("allowed", "is_free"),
    [({"heat": "yes", "idle": "too"}, False), ("both", False), ({"heat": "yes"}, True)],
)
def test_only_a_table_that_restricts_some_actions_leaves_a_new_one_free(
    allowed, is_free, is_embedded
):
    frame = sample_table.frame().assign(yes=True, too=True, both="heat|idle")
    first = mf.read_table(frame, **sample_table.COLUMNS, allowed=allowed)
    second = mf.read_table(frame.replace({"act": {"idle": "vent"}}), **sample_table.COLUMNS)
    assert (np.array(joined_masks(first, second, is_embedded)) == [True, True, is_free]).all()
