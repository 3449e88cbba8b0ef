"""The tuned defaults against known answers, on smaller logs than the benchmark's."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from bench import control
from tests import alarms, samples


def loss(env, model, agents=500):
    return env.regret(model, episodes=32, agents=agents)


def ridge_score(populations, y, **options):
    model = mf.DistributionRidge(**options).fit(populations[:400], y[:400])
    return model.score(populations[400:], y[400:]), model


# Q's error as a share of its spread, and the loss. Each is the measured figure, rounded up.
BOUNDS = {
    "herding": (0.112, 0.011),
    "epidemic": (0.159, 0.139),
    "polarisation": (0.185, 0.043),
    "economy": (0.115, 0.06),
}


@pytest.mark.parametrize("name", mf.envs.NAMES)
def test_well_covered_logs_give_q_star_and_a_good_policy(name):
    env = mf.envs.make(name)
    model = mf.MFFQI(env.gamma).fit(env.sample(1500, 500, seed=11))
    hidden = env._start(200, np.random.default_rng(0))
    probes, truth = (
        env._agents(hidden, 500, torch.Generator().manual_seed(0)),
        env.optimal_q(hidden),
    )
    most_error, most_loss = BOUNDS[name]
    assert (
        np.sqrt(np.mean((model.q_values(probes.numpy()) - truth) ** 2)) < most_error * truth.std()
    )
    assert loss(env, model) < most_loss
    assert model.summary()["warnings"] == []


@pytest.mark.filterwarnings("ignore::mf_scale.ConvergenceWarning")
def test_pessimism_rescues_an_operators_log():
    env = mf.envs.make("polarisation")
    batch = mf.embed(env.sample_trajectories(1500, 500, seed=11, explore=0.08))
    model = samples.on_the_log(env.gamma).fit(batch)
    trusting = mf.MFFQI(**model.settings_ | {"pessimism": 0}).fit(batch)
    assert loss(env, model) < 0.09
    assert loss(env, trusting) > 0.44
    assert model.settings_["view"] != "moments"  # They cannot see a shape.


@alarms.rare_actions
def test_pessimism_does_not_rule_out_a_rare_action_that_is_clearly_better():
    rng = np.random.default_rng(1)
    means, is_rare = rng.uniform(-1, 1, 400), np.arange(400) < 12
    rewards = np.sin(3 * means) + 0.3 * is_rare + 0.2 * rng.normal(size=400)
    states = means[:, None, None] + 0.3 * rng.normal(size=(400, 50, 1))
    log = mf.Transitions(states, is_rare.astype(int), rewards, states)
    model = mf.MFFQI(0, features=16, view="moments").fit(log)
    assert np.diff(model.q_values(states)).mean() == pytest.approx(0.3, rel=0.5)
    assert model.predict(states).mean() > 0.75


def test_one_observed_agent_balances_a_pole():
    task = control.CartPole()
    model = mf.MFFQI(task.gamma).fit(task.play_at_random(1500, seed=11))
    assert task.mean_return(model.predict, seed=0, episodes=8) > 400  # Random play lasts 22 steps.
    assert model.summary()["warnings"] == []


@alarms.poor_policy
@pytest.mark.parametrize("name", ["economy", "polarisation"])
def test_units_and_origins_leave_the_policy_alone(name):
    data = mf.envs.make(name).sample_trajectories(700, 100, seed=2, explore=0.5)
    before, after = (
        part.values.reshape(700, 100, -1).astype(float) for part in (data.states, data.next_states)
    )
    rng, width = np.random.default_rng(0), before.shape[2]
    unit, origin = 10 ** rng.uniform(-6, 6, width), 1e3 * rng.normal(size=width)
    plain = mf.MFFQI(0.9).fit(mf.Transitions(before, data.actions, data.rewards, after))
    moved = mf.MFFQI(0.9).fit(
        mf.Transitions(
            unit * (before + origin), data.actions, 1e-3 * data.rewards + 5, unit * (after + origin)
        )
    )
    found = 1e3 * (moved.q_values(unit * (after + origin)) - 50)
    assert_allclose(found, plain.q_values(after), atol=1e-3)
    assert_array_equal(found.argmax(axis=1), plain.predict(after))


def test_moments_win_among_columns_that_vary_for_no_reason():
    rng = np.random.default_rng(0)
    means = rng.uniform(-1, 1, (500, 1, 8))
    score, model = ridge_score(means + rng.normal(size=(500, 200, 8)), np.sin(3 * means[:, 0, 5]))
    assert score > 0.9
    assert model.settings_["view"] == "moments"
    assert model.summary()["why"]["outer"].endswith("leans on the mean of column 5")


def test_denoising_finds_a_correlation_among_irrelevant_columns():
    rng = np.random.default_rng(0)
    correlation, agents = rng.uniform(-0.8, 0.8, (500, 1)), rng.normal(size=(500, 300, 6))
    agents[:, :, 1] = correlation * agents[:, :, 0] + np.sqrt(1 - correlation**2) * agents[:, :, 1]
    score, model = ridge_score(agents, correlation[:, 0])
    assert model.settings_["view"] == "denoised"
    assert model.settings_["rank"] <= 4
    assert score > 0.97  # The sample's own correlation reaches 0.99.


@pytest.mark.parametrize("view", ["moments", "denoised", "raw"])
def test_each_view_is_respected_repeated_saved_and_fits_other_data(view, data, probes, tmp_path):
    model = mf.MFFQI(0.8, view=view).fit(data)
    settings = json.loads(json.dumps(model.settings_))
    assert settings["view"] == view
    again = mf.MFFQI(**settings).fit(data)
    assert_allclose(again.q_values(probes), model.q_values(probes), atol=1e-9)
    assert {again.summary()["why"][name] for name in ("outer", "ridge")} == {"given"}
    model.save(tmp_path / "policy.mf")
    assert_array_equal(mf.load(tmp_path / "policy.mf").q_values(probes), model.q_values(probes))
    with pytest.warns(mf.DataWarning, match="Barely logged"):
        on_few = mf.MFFQI(**settings | {"ridge": 0.01}).fit(mf.embed(data)[:12])
    assert on_few.settings_["outer"] == settings["outer"]


@pytest.mark.parametrize(
    "given",
    [
        {"ridge": 0.003},
        {"rank": 3},
        {"rank": None},
        {"view": "denoised", "rank": 11},
        {"pessimism": 0.5},
        {"outer": {"name": "matern52", "lengthscale": [0.4], "variance": 2.0}},
        {"view": "moments", "outer": {"name": "rbf", "lengthscale": [1, 2, 3, 4], "variance": 1}},
    ],
    ids=str,
)
def test_given_settings_are_kept(data, given):
    settings = samples.on_the_log(0.5, **given).fit(data).settings_
    assert {name: settings[name] for name in given} == given


@pytest.mark.parametrize(
    "given",
    [
        {"variant": "paper", "view": "moments"},
        {"variant": "paper", "pessimism": 1},
        {"view": "moments", "rank": 2},
        {"view": "denoised", "rank": None},
    ],
    ids=str,
)
def test_settings_that_clash_are_refused(data, given):
    with pytest.raises(mf.InputError, match=list(given)[1]):
        mf.MFFQI(0.5, **given).fit(data)


@pytest.mark.parametrize(("count", "agents"), [(1, 1), (2, 1), (2, 2), (3, 900), (40, 1), (40, 2)])
@pytest.mark.parametrize("view", ["auto", "denoised"])
@pytest.mark.parametrize("features", [2, 1100])
def test_any_size_of_log_gives_the_mean_of_a_reward_that_is_noise(count, agents, view, features):
    populations = samples.gaussians(count, agents)
    y = 5 + 0.01 * np.random.default_rng(1).normal(size=count)
    model = mf.DistributionRidge(view=view, features=features).fit(populations, y)
    assert_allclose(model.predict(samples.gaussians(9, agents, seed=1)), 5, atol=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_rare_events_are_not_fitted_exactly(seed):
    rng = np.random.default_rng(seed)
    stress = rng.random(1500) ** 4  # Most populations are calm, and never have an event.
    populations, risk = 4 * stress[:, None, None] + rng.normal(size=(1500, 100, 1)), stress**2 / 1.5
    model = mf.DistributionRidge().fit(populations[:1000], rng.random(1000) < risk[:1000])
    assert model.score(populations[1000:], risk[1000:]) > 0.85


def test_a_rough_kernel_wins_a_near_tie_and_extrapolates_a_kink():
    rng = np.random.default_rng(0)
    rows, beyond = rng.uniform(-1, 1, (150, 2)), rng.uniform(-1.6, 1.6, (400, 2))
    model = mf.KernelRidge().fit(rows, abs(rows).sum(1) + 0.1 * rng.normal(size=150))
    assert abs(model.predict(beyond) - abs(beyond).sum(1)).mean() < 0.2  # An RBF's is 0.25.


def test_settings_repeat_the_centres_of_a_batch_with_its_own_seed(probes):
    data = mf.Transitions(**samples.log(600))
    model = mf.MFFQI(0.5).fit(mf.embed(data, seed=5))
    assert_allclose(
        mf.MFFQI(**model.settings_).fit(data).q_values(probes), model.q_values(probes), atol=1e-9
    )


def test_what_follows_a_terminal_transition_is_ignored():
    task = control.CartPole()
    data = task.play_at_random(300, seed=0)
    filled = np.where(data.terminals[:, None], 999, data.next_states.values)[:, None]
    other = mf.Transitions(data.states, data.actions, data.rewards, filled, data.terminals)
    assert_allclose(
        *(samples.on_the_log(0.8).fit(log).q_values(data.states) for log in (data, other))
    )
