import json
from enum import Enum

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mf_scale as mf
from mf_scale.ridge.solvers import krylov
from tests import alarms, samples

LOG = samples.log()


def fit(changes=None, gamma=0.9, **options):
    return samples.on_the_log(gamma, **options).fit(mf.Transitions(**LOG | (changes or {})))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "cg"},
        {"centers": 20},
        {"iterations": 150},
        # With no intercept, the ridge leaves ripples in a constant Q, and they are taken for noise.
        pytest.param({"variant": "paper"}, marks=alarms.few_agents),
    ],
    ids=str,
)
@pytest.mark.parametrize("reward", [1, -1, 0])
@pytest.mark.parametrize(("terminal", "horizon"), [(False, 10), (True, 1)])
def test_a_constant_reward(probes, options, reward, terminal, horizon):
    model = fit({"rewards": [reward] * 90, "terminals": [terminal] * 90}, features=32, **options)
    # With no intercept, the paper's ridge shrinks Q a little.
    assert_allclose(
        model.q_values(probes), reward * horizon, rtol=1e-2 if "variant" in options else 1e-6
    )


@alarms.rare_actions
def test_a_chain_with_a_terminal_state_and_a_mask():
    """Three places. "go" moves right and pays 1 on leaving the last; "stay" pays 0.05."""
    place, action = np.tile([0, 1, 2], 2), np.repeat(["go", "stay"], 3)
    goes = action == "go"
    as_population = lambda places: np.reshape(places, (-1, 1, 1))  # noqa: E731
    arguments = (as_population(place), action, np.where(goes, place == 2, 0.05))
    after, ends = as_population(place + goes), goes & (place == 2)
    settings = samples.FIXED | {"ridge": 1e-10}

    free = mf.MFFQI(0.9, **settings).fit(mf.Transitions(*arguments, after, ends))
    best = np.array([0.81, 0.9, 1])
    assert_allclose(
        free.q_values(as_population([0, 1, 2])), np.c_[best, 0.05 + 0.9 * best], atol=1e-3
    )

    no_going = mf.Populations(after, allowed=[[False, True]] * 6)
    masked = mf.MFFQI(0.9, **settings).fit(mf.Transitions(*arguments, no_going, ends))
    assert_allclose(masked.q_values(as_population([0, 2])), [[0.45, 0.5], [1, 0.5]], atol=1e-3)
    assert masked.predict(as_population([2, 2]), allowed=[[1, 1], [0, 1]]).tolist() == [
        "go",
        "stay",
    ]


@pytest.mark.parametrize("labels", [[-7, 3, 2**40], ["down", "hold", "up"], [0.25, 0.5, 2.0]])
def test_any_labels(model, probes, labels):
    relabelled = fit({"actions": [labels[a] for a in LOG["actions"]]})
    assert relabelled.actions_.tolist() == labels
    assert relabelled.predict(probes).tolist() == [labels[a] for a in model.predict(probes)]


@pytest.mark.parametrize("variant", ["default", "paper"])
def test_an_unlogged_action_is_never_chosen(probes, variant):
    # Every logged reward is negative, so an unlogged action's prior of zero would win.
    batch = mf.embed(mf.Transitions(**LOG | {"rewards": LOG["rewards"] - 5}))
    model = samples.on_the_log(0.5, variant=variant).fit(batch[LOG["actions"] != 1])
    assert model.actions_.tolist() == [0, 2]
    assert model.q_values(probes).shape == (15, 2)
    assert set(model.predict(probes)) == {0, 2}


def test_ties_from_truncation_are_broken_by_the_untruncated_values(probes):
    free = fit(gamma=0, q_bounds=None, **samples.FIXED)
    capped = fit(gamma=0, q_bounds=(-2, -1), **samples.FIXED)
    assert (capped.q_values(probes) == -1).all()
    assert_array_equal(capped.predict(probes), free.q_values(probes).argmax(axis=1))
    assert capped.predict(probes).any()


@pytest.mark.parametrize("seed", range(3))
def test_reordering_agents_changes_nothing(model, probes, seed):
    order = np.random.default_rng(seed).permutation(40)
    shuffled = fit({name: LOG[name][:, order] for name in ("states", "next_states")})
    assert_allclose(
        shuffled.q_values(probes[:, order[order < 20]]), model.q_values(probes), atol=1e-4
    )


@alarms.few_agents
def test_duplicating_agents_changes_nothing_for_a_fitted_model_or_fixed_settings(probes):
    few = samples.log(agents=20)  # Tuning takes the raw view. The denoised one counts agents.
    model = fit(few)
    expected = model.q_values(probes)
    assert_allclose(model.q_values(probes.repeat(3, axis=1)), expected, atol=1e-5)
    doubled = few | {name: few[name].repeat(2, axis=1) for name in ("states", "next_states")}
    assert_allclose(fit(doubled, **model.settings_).q_values(probes), expected, atol=1e-4)
    assert_allclose(
        fit(doubled, rank=5).q_values(probes), fit(few, rank=5).q_values(probes), atol=1e-4
    )


@pytest.mark.parametrize(("threads", "memory"), [(3, "auto"), (1, "27MB")])
def test_threads_and_memory_change_nothing(model, probes, set_threads, threads, memory):
    set_threads(threads)
    assert_allclose(fit(memory=memory).q_values(probes), model.q_values(probes), atol=1e-5)


def test_the_rewards_units_and_origin_carry_through(model, probes):
    found = fit({"rewards": 1e4 * LOG["rewards"] - 3e5}).q_values(probes)
    assert_allclose((found + 3e6) / 1e4, model.q_values(probes), atol=1e-4)


def test_settings_repeat_the_fit_and_the_seed_matters(model, probes):
    settings = json.loads(json.dumps(model.settings_))
    assert_allclose(fit(**settings).q_values(probes), model.q_values(probes), atol=1e-9)
    assert_array_equal(fit().q_values(probes), model.q_values(probes))
    assert np.abs(fit(seed=1).q_values(probes) - model.q_values(probes)).max() > 1e-4


def test_an_embedded_batch_and_tensors_give_the_same_model(data, model, probes):
    assert_array_equal(
        samples.on_the_log(0.9).fit(mf.embed(data)).q_values(probes), model.q_values(probes)
    )
    from_tensors = fit({name: torch.tensor(array) for name, array in LOG.items()})
    q = from_tensors.q_values(torch.tensor(probes))
    assert isinstance(q, torch.Tensor)
    assert_allclose(q, model.q_values(probes), atol=1e-9)
    assert isinstance(from_tensors.predict(torch.tensor(probes)), np.ndarray)


def test_trajectories_equal_their_transitions_and_are_embedded_once(probes):
    episodes = np.repeat(np.arange(9), 10)
    rows = np.flatnonzero(np.diff(episodes) == 0)
    states, actions, rewards = LOG["states"], LOG["actions"], LOG["rewards"]
    joined = mf.Transitions.from_trajectories(states, actions, rewards, episodes=episodes)
    listed = mf.Transitions(states[rows], actions[rows], rewards[rows], states[rows + 1])
    first, second = (samples.on_the_log(0.5).fit(given) for given in (joined, listed))
    assert_allclose(first.q_values(probes), second.q_values(probes), atol=1e-6)
    assert first.summary()["data"]["agent_states"] == 90 * 40


def test_context_joins_the_kernel(probes):
    hour = np.random.default_rng(0).uniform(0, 24, (2, 90))
    changes = {
        "states": mf.Populations(LOG["states"], context=hour[0]),
        "next_states": mf.Populations(LOG["next_states"], context=hour[1]),
        "rewards": (hour[0] - 12) * (LOG["actions"] - 1),
    }
    model = fit(changes, gamma=0)
    assert (model.predict(probes, context=[3] * 15) == 0).all()
    assert (model.predict(probes, context=[21] * 15) == 2).all()
    with pytest.raises(mf.InputError, match="context has 0 columns"):
        model.predict(probes)


@alarms.no_signal
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("count", [1, 2, 30])
def test_identical_populations_give_the_mean_reward(solver, count):
    states = np.ones((count, 3, 2))
    data = mf.Transitions(states, ["only"] * count, np.arange(count), states)
    assert_allclose(
        samples.on_the_log(0.5, solver=solver).fit(data).q_values(states[:1]), count - 1, atol=1e-3
    )


def test_an_unconverged_solve_is_reported(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_STEPS", 1)
    with pytest.warns(mf.ConvergenceWarning) as caught:
        model = fit(solver="cg", **samples.FIXED | {"ridge": 1e-12})
    assert "solves did not converge" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert model.summary()["iteration"]["stopped"] == "solver failed"


def test_enums_stand_for_their_values():
    members = list(Enum("Action", {"DOWN": "down", "HOLD": "hold", "UP": "up"}, type=str))
    data = mf.Transitions(**LOG | {"actions": [members[a] for a in LOG["actions"]]})
    assert data.actions.tolist() == [members[a].value for a in LOG["actions"]]


def test_settings_from_a_batch_repeat_the_fit_on_the_agents(data, probes):
    model = samples.on_the_log(0.9).fit(mf.embed(data, seed=3))
    assert_allclose(fit(**model.settings_).q_values(probes), model.q_values(probes), atol=1e-9)


def test_the_summary_is_json_and_prints(model):
    summary = model.summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["data"]["action_counts"] == np.bincount(LOG["actions"]).tolist()
    assert list(summary["seconds"]) == ["embed", "tune", "prepare", "iterate"]
    assert "converged" in str(summary)


def test_clone_keeps_options_and_forgets_the_fit(model):
    copy = clone(model)
    assert copy.get_params() == model.get_params()
    assert not hasattr(copy, "actions_")


def test_global_state_is_left_alone(data, probes, model):
    def snapshot():
        legacy = np.random.get_state()  # noqa: NPY002
        return (
            legacy[1].tolist(),
            legacy[2],
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before = snapshot()
    torch.set_default_dtype(torch.float64)
    try:
        found = samples.on_the_log(0.9).fit(data).q_values(probes)
        samples.on_the_log(0.9, solver="cg").fit(mf.envs.make("herding").sample(80, 200))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert snapshot() == before
    assert_array_equal(found, model.q_values(probes))


def test_options_that_a_subclass_fixes_are_used(data):
    class Stiff(mf.MFFQI):
        def __init__(self, gamma=0.5):
            super().__init__(gamma, features=16, ridge=0.25)

    settings = Stiff().fit(data).settings_
    assert (settings["features"], settings["ridge"]) == (16, 0.25)
