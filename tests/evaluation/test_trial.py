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
    assert "trial=(all its episodes, all the others)" in before.advice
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


def constant(action, reward, lengths, ends=slice(0)):
    episodes = np.arange(len(lengths)).repeat(lengths)
    states = np.tile(np.linspace(-1, 1, 30)[:, None], (len(episodes), 1, 1))
    terminals = np.isin(np.arange(len(episodes)), np.cumsum(lengths)[ends] - 1)
    columns = np.full(len(episodes), action), np.full(len(episodes), reward)
    return mf.Transitions(states, *columns, states, terminals=terminals, episodes=episodes)


def test_returns_stop_at_an_ending_and_a_few_short_episodes_spoil_nothing(before):
    logs = constant(0, 2.0, [2] * 4 + [40] * 6, slice(4)), constant(1, 1.0, [3] + [30] * 29)
    gain = Trial.of(before.policy, logs, before.data).gain
    counted = (1 - needs.GAMMA**30) / (1 - needs.GAMMA)
    assert gain.policy.value == pytest.approx(2 * (0.4 * (1 + needs.GAMMA) + 0.6 * counted))
    assert (gain.baseline.value, gain.trusted) == (pytest.approx(counted), True)


def test_a_gap_cuts_an_episode_off(before, careless):
    agents, actions, rewards = needs.run(steered(careless), 20, 41, 1)
    kept = np.r_[0:3, 7:40]
    columns = (np.concatenate(k[kept]) for k in (agents, actions, rewards, agents[1:]))
    tried = mf.Transitions(*columns, episodes=np.tile(np.arange(20), len(kept)))
    gain = Trial.of(before.policy, (tried, arm(operator(2), 20, 2)), before.data).gain
    assert "first log stop, or skip a step" in gain.doubts[0]


def test_a_policy_that_was_rescued_is_not_deployed(careless, log):
    step = steered(careless)
    rescued = arm(lambda agents, need: step(agents, need) | (need > 0.7), 300, 1)
    found = mf.assess(careless, log, trial=(rescued, arm(operator(2), 300, 2)))
    assert found.trial.low > 0
    assert found.decision == "log more"
    assert "overruled in 11% of its steps" in found.verdict


def test_a_trial_that_refutes_the_log_takes_back_what_else_it_endorsed():
    harmless = needs.log(False)
    model = mf.MFFQI(needs.GAMMA, features=32).fit(harmless)
    logs = arm(steered(model), 30, 1), arm(operator(2), 30, 2)
    plain, tried = (mf.assess(model, harmless, trial=each) for each in (None, logs))
    assert plain.rule_verdict.startswith("This rule beats")
    assert tried.rule_verdict.endswith("The trial contradicts what the earlier log suggests.")
    assert (tried.decision, tried.outlook) == ("do not deploy", "")


def test_a_trial_too_short_for_a_harm_to_show_settles_nothing(careless, log):
    logs = arm(steered(careless), 60, 1, steps=4), arm(operator(2), 60, 2, steps=4)
    found = mf.assess(careless, log, trial=logs)
    assert found.trial.low > 0
    assert (found.decision, found.experiment.steps) == ("log more", 30)
    assert (
        "first log stop, or skip a step, with 66% of a value's weight still to come"
        in found.verdict
    )


def test_logs_that_are_not_the_models_trial_are_refused(careless, log):
    tried, usual = arm(steered(careless), 12, 1), arm(operator(2), 12, 2)
    for trial, words in [
        ((usual, tried), "first log, and 100% of the second's"),
        (tried, "trial needs two logs"),
        ((tried, tried), "100% of the steps"),
        ((tried, "usual.npz"), "in the trial's second log"),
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
