"""Whole fits whose backup runs through fitted dynamics."""

import json
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from bench import control, hard_cases, problems
from mf_scale.dynamics import latent
from tests import alarms
from tests.parallel.ranks import run
from tests.saved.record import stop_fit

HERDING = mf.envs.make("herding")


def crowds(count=600, agents=40, seed=0):
    """Arguments of `Transitions`. Each action pushes the mean, and the best push is toward 0."""
    rng = np.random.default_rng(seed)
    means, up = rng.uniform(-2, 2, count), rng.integers(2, size=count)
    moved = means + 0.6 * up - 0.3
    states, after = (
        at[:, None, None] + 0.3 * rng.normal(size=(count, agents, 1)) for at in (means, moved)
    )
    return {"states": states, "actions": up, "rewards": -(moved**2), "next_states": after}


def at(*means):
    return np.array(means)[:, None, None] + np.linspace(-0.5, 0.5, 40)[:, None]


def fit(data, gamma=0.9, checkpoint=None, **options):
    model = mf.MFFQI(gamma, device="cpu", **options).fit(data, checkpoint=checkpoint)
    assert model.settings_["view"] == "latent"
    return model


def regret(env, model, agents=500):
    return env.regret(model, episodes=32, agents=agents)


@pytest.fixture(scope="module")
def shapes():
    """A log whose coordinates need the embedding, its model and some populations."""
    data = mf.envs.make("polarisation").sample(600, 200, seed=11)
    return data, fit(data), data.next_states[:20]


@pytest.fixture(scope="module")
def plain():
    return fit(mf.Transitions(**crowds()))


@pytest.mark.parametrize(("operator", "most"), [(problems.biased, 0.06), (problems.idle, 0.05)])
@alarms.poor_policy
def test_a_poor_operator_is_not_copied(operator, most):
    model = fit(problems.logged_by(operator, HERDING, 1500, 300, seed=11))
    assert model.summary()["policy"]["trust_in_operator"] < 0.1
    assert regret(HERDING, model) < most  # The operators lose 0.48 and 0.69.


@alarms.poor_policy
def test_a_good_operators_value_is_kept():
    env = mf.envs.make("economy")
    model = fit(batch := mf.embed(env.sample_trajectories(1500, 500, seed=11)))
    assert model.summary()["policy"]["trust_in_operator"] > 0.5
    assert regret(env, model) < 0.05 < regret(env, fit(batch, pessimism=0))


@pytest.mark.parametrize("make", [problems.Drift, hard_cases.Minority, hard_cases.Cliff])
def test_harder_problems_need_two_coordinates(make):
    model = fit((env := make()).sample(1500, 500, seed=11))
    assert "from 2 coordinates" in model.summary()["why"]["view"]
    assert regret(env, model) < 0.06


@pytest.mark.parametrize(
    ("log", "remedy"),
    [
        (lambda env: env.sample(200, 500, seed=12), "transitions"),
        (lambda env: env.sample(12_000, 30, seed=11), "agents"),
        (lambda env: problems.logged_by(problems.idle, env, 600, 500, seed=11), "exploration"),
    ],
    ids=["short", "few agents", "idle"],
)
@alarms.rare_actions
def test_a_poor_policy_comes_with_its_loss_and_a_remedy(log, remedy):
    data = log(env := mf.envs.make("economy"))
    with pytest.warns(mf.DataWarning, match=f"may be poor.* most is more {remedy}"):
        model = fit(data)
    lost = regret(env, model, agents=int(data.states.sizes[0]))
    assert lost / 3 < model.summary()["policy"]["expected_loss"] < 3 * lost


def test_the_report_gives_the_expected_loss(shapes, tmp_path):
    data, model, _ = shapes
    said = f"loses {model.summary()['policy']['expected_loss']:.0%} of"
    (assessment := mf.assess(model, data)).save(tmp_path / "report.html")
    assert said in str(assessment)
    assert said in (tmp_path / "report.html").read_text()


def test_the_same_few_agents_in_each_episode_do_not_pass_for_a_state():
    rng = np.random.default_rng(2)
    crowd, rows = rng.uniform(-2, 2, (30, 1)) + 0.3 * rng.normal(size=(30, 40)), []
    for up in rng.integers(2, size=(15, 30)):
        after = crowd + 0.6 * up[:, None] - 0.3 + 0.05 * rng.normal(size=crowd.shape)
        rows.append((crowd[..., None], up, -abs(after.mean(1)), after[..., None]))
        crowd = after
    model = fit(mf.Transitions(*map(np.concatenate, zip(*rows, strict=True))))
    means = np.r_[1:20] / 10
    assert_array_equal(model.predict(at(*-means, *means)), [1] * 19 + [0] * 19)


@alarms.poor_policy
def test_masks_bind_the_backup(plain):
    log, free = crowds(), plain
    only_up = np.tile([False, True], (600, 1))
    after = mf.Populations(log["next_states"], allowed=only_up)
    bound = fit(mf.Transitions(**log | {"next_states": after}), gamma=0.5)
    assert (free.predict(at(0.3)), bound.predict(at(0.3))) == (0, 0)
    means = -1.2 + 0.3 * np.arange(1, 12)  # Where the crowd goes if it is always pushed up.
    assert bound.q_values(at(-1.2))[0, 1] == pytest.approx(-(means**2) @ 0.5 ** np.r_[:11], abs=0.1)
    assert (free.predict(at(-0.2)), bound.predict(at(-0.2))) == (1, 0)


def test_context_counts_if_it_matters():
    log, rng = crowds(1000), np.random.default_rng(1)
    context = rng.uniform(-1, 1, (1000, 2))
    goal = 1000 * context[:, 0] + 5
    log["rewards"] = -((log["next_states"].mean((1, 2)) - context[:, 0]) ** 2)
    for name in ("states", "next_states"):
        log[name] = mf.Populations(log[name], context=np.c_[goal, rng.normal(size=1000)])
    model = fit(mf.Transitions(**log))
    assert "from 2 coordinates" in model.summary()["why"]["view"]
    assert_array_equal(model.predict(at(0.0, 0.0), context=[[-500, 0], [500, 0]]), [0, 1])


def test_ragged_and_weighted_populations():
    log, rng = crowds(agents=80), np.random.default_rng(1)
    for name in ("states", "next_states"):
        crowd = [each[: rng.integers(20, 80)] for each in log[name]]
        log[name] = mf.Populations(crowd, weights=[rng.uniform(1, 3, len(each)) for each in crowd])
    assert_array_equal(fit(mf.Transitions(**log)).predict(at(-1, -0.2, 0.2, 1)), [1, 1, 0, 0])


def test_copies_the_order_of_agents_and_a_shift_of_the_reward_change_nothing(plain):
    log, probes = crowds(), at(-1, 0.1, 1.5)
    expected = plain.q_values(probes)
    changed = log | {"states": log["states"][:, ::-1], "rewards": log["rewards"] + 1e6}
    assert_allclose(fit(mf.Transitions(**changed)).q_values(probes) - 1e7, expected, atol=2e-3)
    twice = fit(mf.Transitions(**{name: np.concatenate([x, x]) for name, x in log.items()}))
    assert_allclose(twice.q_values(probes), expected, atol=0.1)


def test_settings_files_and_solvers_give_the_same_answer(shapes, tmp_path):
    data, model, probes = shapes
    expected, settings = model.q_values(probes), json.loads(json.dumps(model.settings_))
    assert "embedding" in model.summary()["why"]["view"]
    assert_allclose(mf.MFFQI(**settings).fit(data).q_values(probes), expected, atol=1e-9)
    assert_allclose(fit(data, solver="cg", backend="torch").q_values(probes), expected, atol=2e-3)
    model.save(tmp_path / "policy.mf")
    loaded = mf.load(tmp_path / "policy.mf")
    assert_array_equal(loaded.q_values(probes), expected)
    assert_array_equal(loaded.decide(probes).action, expected.argmax(1))


@pytest.mark.filterwarnings("ignore:Q ran to its bound")
@alarms.rare_actions
def test_settings_fit_a_log_that_is_too_short_for_a_model(shapes):
    data, model, _ = shapes
    with pytest.warns(mf.DataWarning, match="view='latent' was not used, as the log has too few"):
        refitted = mf.MFFQI(**model.settings_ | {"backup": "auto"}).fit(mf.embed(data)[:30])
    assert refitted.settings_["view"] != "latent"


def test_one_step_gives_the_reward():
    model = fit(mf.Transitions(**crowds()), view="latent", iterations=1, pessimism=0)
    assert_allclose(model.q_values(at(-1, 1)), [[-1.69, -0.49], [-0.49, -1.69]], atol=0.06)


def test_a_margin_is_surer_with_more_data():
    probes = at(-1, 0.5, 1)
    few, many = (fit(mf.Transitions(**crowds(n))).decide(probes) for n in (300, 3000))
    assert (many.uncertainty < 0.8 * few.uncertainty).all()
    assert (many.uncertainty < many.margin).all()


def test_a_stopped_fit_resumes(shapes, tmp_path, monkeypatch):
    data, _, probes = shapes
    stop_fit({"features": 128}, data, tmp_path)
    expected = fit(data, 0.8, features=128).q_values(probes)
    monkeypatch.delattr(latent, "search")
    resumed = fit(data, 0.8, tmp_path, features=128)
    assert resumed.summary()["job"]["resumed_at_step"] > 0
    assert_allclose(resumed.q_values(probes), expected, atol=1e-4)


def answers_of_a_rank(count):
    data = mf.envs.make("polarisation").sample(count, 100, seed=11)
    return fit(data, features=64).q_values(data.states[:20])


@alarms.few_agents
def test_ranks_agree_on_a_log_that_is_longer_than_their_shared_sample():
    expected = answers_of_a_rank(4500)
    for found in run(2, partial(answers_of_a_rank, 4500)):
        assert_allclose(found, expected, atol=1e-4)


def test_successive_steps_keep_dynamics_that_miss_a_part():
    with pytest.warns(mf.DataWarning, match="The fitted dynamics miss"):
        model = fit(HERDING.sample_trajectories(1000, 30, seed=11))
    assert regret(HERDING, model, agents=30) < 0.04  # On the logged transitions it is 0.044.


def test_an_operators_log_that_no_model_fits_is_reported():
    data = HERDING.sample_trajectories(2000, 30, seed=11)[::2]
    with pytest.warns(mf.DataWarning, match="loss cannot be estimated, as fitted dynamics miss"):
        summary = mf.MFFQI(0.9).fit(data).summary()
    assert summary["why"]["backup"].startswith("on the logged transitions")
    assert summary["policy"]["expected_loss"] is None


def test_survival_keeps_to_the_log_unless_pessimism_is_off():
    task = control.CartPole()
    model = mf.MFFQI(task.gamma).fit(batch := mf.embed(task.play_at_random(8000, seed=12)))
    again, drifting = (
        mf.MFFQI(**model.settings_ | given).fit(batch) for given in ({}, {"pessimism": 0})
    )
    steps = [
        task.mean_return(each.predict, seed=0, episodes=8) for each in (model, again, drifting)
    ]
    assert steps[0] == steps[1] > 450 > steps[2]


@alarms.few_agents
def test_moments_that_barely_see_the_state_do_not_pass_the_check():
    env = mf.envs.make("polarisation")
    assert regret(env, fit(env.sample(4500, 100, seed=11), features=64), agents=100) < 0.08


@alarms.poor_policy
@pytest.mark.parametrize("is_sampled", [False, True])
def test_an_actions_effect_is_right_for_a_whole_system_and_for_samples_of_one(is_sampled):
    """An operator pushes the true mean toward 0. Each agent of the whole system wanders alone."""
    rng, means, states, actions = np.random.default_rng(0), np.zeros(100), [], []
    for _ in range(41):
        spread = rng.normal(size=(100, 50, 1))
        spread -= 0 if is_sampled else spread.mean(1, keepdims=True)
        states.append(means[:, None, None] + spread)
        actions.append(np.where(rng.random(100) < 0.2, rng.integers(2, size=100), means < 0))
        means = means + 0.2 * actions[-1] - 0.1 + 0.2 * rng.normal(size=100)
    states = np.stack(states, 1)
    rewards = states[:, :-1].mean(2).ravel()
    actions = np.stack(actions[:-1], 1).ravel()
    data = mf.Transitions.from_trajectories(
        states.reshape(-1, 50, 1), actions, rewards, episodes=np.r_[:100].repeat(41)
    )
    gap = np.diff(fit(data, gamma=0.2, pessimism=0).q_values(states[:, 0])).mean()
    assert gap == pytest.approx(0.2 * 0.2 / 0.8, rel=0.2)


@alarms.rare_actions
def test_a_fold_with_only_one_action_can_be_refitted():
    log = crowds(1200)
    rows = np.r_[np.flatnonzero(log["actions"] == 0), np.flatnonzero(log["actions"])[0]]
    data = mf.Transitions(**{name: column[rows] for name, column in log.items()})
    with pytest.warns(mf.DataWarning, match="cannot be trusted.* almost never took"):
        found = mf.evaluate(fit(data), data)
    assert not any("broke down" in doubt for doubt in found.doubts)
