"""Verdicts from a trial of the policy, where the log could not tell."""

import json

import numpy as np
import pytest
from scipy import stats

import mf_scale as mf
from mf_scale.evaluation.trial import Trial
from tests import alarms, needs

pytestmark = alarms.poor_policy


def operator(seed):
    """That of `needs.log`."""
    rng = np.random.default_rng(seed)
    return lambda _, need: np.where(
        rng.random(len(need)) < 0.2, rng.integers(2, size=len(need)), need > 0.3
    )


def steered(model):
    controller = model.controller()
    return lambda agents, _: controller.step(agents)


def returns(choose, episodes, seed, steps=30):
    return needs.GAMMA ** np.arange(steps) @ needs.run(choose, episodes, steps, seed)[2]


def arm(choose, episodes, seed, steps=30, **more):
    """The episodes' rows are mixed, as they would be when logged side by side."""
    columns = map(np.concatenate, needs.run(choose, episodes, steps + 1, seed))
    labels = np.tile(np.arange(episodes), steps + 1)
    return mf.Transitions.from_trajectories(*columns, episodes=labels, **more)


@pytest.fixture(scope="module")
def log():
    return needs.log()


@pytest.fixture(scope="module")
def careless(log):
    """It never relieves the need, since the log shows only what that costs."""
    return mf.MFFQI(needs.GAMMA, features=32, backup="log").fit(log)


@pytest.fixture(scope="module")
def before(careless, log):
    return mf.assess(careless, log)


def test_the_trial_that_is_asked_for_exposes_a_policy_that_the_log_flatters(careless, log, before):
    asked = before.experiment
    assert before.comparisons[0].value > 0
    assert (before.decision, asked.is_trial, asked.steps) == ("log more", True, 30)
    assert "trial=(its episodes, the others)" in before.advice
    half = asked.episodes // 2
    after = mf.assess(
        careless, log, trial=(arm(steered(careless), half, 1), arm(operator(2), half, 2))
    )
    truth = returns(steered(careless), 3000, 3).mean() - returns(operator(4), 3000, 4).mean()
    assert after.trial.low < truth < after.trial.high < 0
    assert (after.decision, after.experiment) == ("do not deploy", None)
    assert json.loads(json.dumps(after.to_dict()))["trial"]["value"] == after.trial.value
    assert f"from the trial's {asked.episodes} episodes" in after.verdict


def test_intervals_hold_and_are_narrower_than_welchs(before, careless):
    truth = returns(steered(careless), 4000, 0).mean() - returns(operator(1), 4000, 1).mean()
    held, ratios = [], []
    for seed in range(2, 62, 2):
        logs = arm(steered(careless), 25, seed), arm(operator(seed), 40, seed + 1)
        gain = Trial.of(before.policy, logs, before.data).gain
        plain = returns(steered(careless), 25, seed), returns(operator(seed), 40, seed + 1)
        low, high = stats.ttest_ind(*plain, equal_var=False).confidence_interval()
        held.append(gain.low < truth < gain.high)
        ratios.append((gain.high - gain.low) / (high - low))
    assert sum(held) >= 26  # At 95%, fewer would have a chance of 1.6%.
    assert 0.5 < np.mean(ratios) < 1


def test_returns_stop_at_an_ending_and_at_the_shortest_episode_that_was_cut_off(before):
    def constant(action, reward, lengths, ends):
        episodes = np.arange(len(lengths)).repeat(lengths)
        states = np.tile(np.linspace(-1, 1, 30)[:, None], (len(episodes), 1, 1))
        terminals = np.isin(np.arange(len(episodes)), np.cumsum(lengths)[ends] - 1)
        full = np.ones(len(episodes))
        return mf.Transitions(
            states,
            action * full.astype(int),
            reward * full,
            states,
            terminals=terminals,
            episodes=episodes,
        )

    logs = (
        constant(0, 2.0, [2, 40] * 5, slice(0, None, 2)),
        constant(1, 1.0, [25, 50] * 5, slice(0)),
    )
    gain = Trial.of(before.policy, logs, before.data).gain
    counted = (1 - needs.GAMMA**25) / (1 - needs.GAMMA)
    assert gain.policy.value == pytest.approx(1 + needs.GAMMA + counted)
    assert gain.baseline.value == pytest.approx(counted)


def test_a_trial_too_short_for_a_harm_to_show_settles_nothing(careless, log):
    logs = arm(steered(careless), 60, 1, steps=4), arm(operator(2), 60, 2, steps=4)
    found = mf.assess(careless, log, trial=logs)
    assert found.trial.low > 0
    assert (found.decision, found.experiment.steps) == ("log more", 30)
    assert "stops after 4 steps, with 66% of a value's weight still to come" in found.verdict


def test_logs_that_are_not_the_models_trial_are_refused(careless, log):
    tried, usual = arm(steered(careless), 12, 1), arm(operator(2), 12, 2)
    for trial, words in [
        ((usual, tried), "first log, and 100% of the second's"),
        (tried, "trial needs two logs"),
        ((arm(steered(careless), 3, 1), usual), "10 or more labelled episodes"),
    ]:
        with pytest.raises(mf.InputError, match=words):
            mf.assess(careless, log, trial=trial)


def test_a_controller_with_a_memory_is_recognised_in_every_step(log):
    model = mf.MFFQI(needs.GAMMA, features=32).fit(log)
    tried = arm(steered(model), 12, 1)
    assert 0 < tried.actions.mean() < 1  # Only its quota has it act.
    with pytest.raises(mf.InputError, match="and 100% of the second's"):
        mf.assess(model, log, trial=(arm(operator(2), 12, 2), tried))


def test_a_trial_with_a_deadline():
    """An investment costs 2.5 and pays 1 at each later step, so it pays in the first two of five."""

    def episodes(actions, seed):
        rng = np.random.default_rng(seed)
        levels = np.c_[rng.uniform(0, 4, len(actions)), actions].cumsum(1)
        agents = levels[..., None, None] + 0.1 * rng.normal(size=(*levels.shape, 30, 1))
        columns = agents[:, :-1], actions, levels[:, :-1] - 2.5 * actions, agents[:, 1:]
        labels = np.arange(len(actions)).repeat(5)
        return mf.Transitions(*map(np.concatenate, columns), episodes=labels)

    log = episodes(np.random.default_rng(0).integers(2, size=(60, 5)), 1)
    model = mf.MFFQI(1, horizon=5, features=32).fit(log)
    best, late = (
        episodes(np.tile(each, (40, 1)), 2) for each in ([1, 1, 0, 0, 0], [0, 0, 0, 1, 1])
    )
    found = mf.assess(model, log, trial=(best, late))
    assert (found.decision, found.trial.value) == ("deploy", pytest.approx(1.5 + 0.5 + 1.5 + 2.5))


def test_the_command_takes_a_trial(run, careless, log):
    careless.save("policy.mf")
    logs = {"log": log, "tried": arm(steered(careless), 20, 1), "usual": arm(operator(2), 20, 2)}
    for name, each in logs.items():
        mf.embed(each, like=careless).save(f"{name}.mf")
    printed = run("evaluate policy.mf log.mf --trial tried.mf usual.mf").out
    assert printed.startswith("Do not deploy the learned policy.")
    refusal = run("report policy.mf log.mf --trial tried.mf usual.mf --out usual.mf", 2).err
    assert "would overwrite an input" in refusal
