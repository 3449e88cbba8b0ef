"""`mf.evaluate` where each agent has its own action."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from mf_scale.coverage.tally import Tally
from mf_scale.evaluation.agents import log as agent_log
from tests.control import roads
from tests.evaluation import agents
from tests.evaluation.agents import customers, trial, value_of, voter_table, voters

NOBODY, EVERYONE = mf.Constant(0), mf.Constant(1)


def positives(x):
    return x[:, 0] > 0


def holds(found, truth, within):
    """It is trusted, holds the truth, and is not uselessly wide."""
    return found.trusted and found.low <= truth <= found.high < found.low + 2 * within


def doubted(message, *arguments, **options):
    with pytest.warns(mf.DataWarning, match=message):
        return mf.evaluate(*arguments, **options)


def test_intervals_on_a_trial_hold_as_often_as_they_say():
    gains = [mf.evaluate(positives, trial(600, seed=k), baseline=NOBODY) for k in range(30)]
    assert sum(holds(each, 0.5, 0.25) for each in gains) >= 26
    reach = np.mean([each.high - each.low for each in gains]) / 2
    assert reach == pytest.approx(1.96 * np.std([each.value for each in gains]), rel=0.3)
    assert "do not affect each other" in str(gains[0])


def test_the_logging_policy_is_worth_the_weighted_mean_reward():
    plain = trial(500)
    weights = np.random.default_rng(0).integers(1, 5, 500)
    states = mf.Populations(plain.states.values[None], weights=weights[None])
    found = mf.evaluate(mf.LOGGED, mf.AgentTransitions(states, plain.actions, plain.rewards))
    assert found.value == pytest.approx(np.average(plain.rewards, weights=weights), abs=1e-5)


def test_an_operator_who_favours_some_agents_is_seen_through():
    log = trial(6000, steepness=1.0)
    assert log.rewards[log.actions == 1].mean() - log.rewards[log.actions == 0].mean() > 2
    assert holds(mf.evaluate(EVERYONE, log, baseline=NOBODY), 0.5, 0.15)


def test_logged_propensities_undo_a_cause_that_the_state_lacks():
    rng = np.random.default_rng(0)
    hidden = rng.random(6000) < 0.5
    treated = rng.random(6000) < (chance := np.where(hidden, 0.4, 0.1))
    columns = rng.normal(size=(6000, 1)), treated, hidden + 0.2 * treated
    log = mf.AgentTransitions(*columns, propensities=np.where(treated, chance, 1 - chance))
    assert holds(mf.evaluate(EVERYONE, log, baseline=NOBODY), 0.2, 0.06)


def test_scarce_treatment_whose_share_follows_each_sites_fortunes():
    rng = np.random.default_rng(0)
    treated = rng.random((4, 5000)) < np.array([0.01, 0.02, 0.04, 0.08])[:, None]
    rewards = np.arange(4)[:, None] + treated + 0.3 * rng.normal(size=treated.shape)
    log = mf.AgentTransitions(rng.normal(size=(4, 5000, 2)), treated, rewards)
    assert holds(
        mf.evaluate(EVERYONE, log, baseline=NOBODY), 1, 0.2
    )  # The plain difference is 1.8.


@pytest.mark.parametrize("by", ["clusters", "steps"])
def test_what_a_group_shares_counts_once(by):
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 10))
    states, treated = rng.normal(size=(60, 10, 1)), rng.integers(2, size=(60, 10))
    log = mf.AgentTransitions(states, treated, rewards)
    if by == "clusters":
        columns = states.reshape(-1, 1), treated.ravel(), rewards.ravel()
        log = mf.AgentTransitions(*columns, clusters=np.arange(60).repeat(10))
    found = mf.evaluate(mf.LOGGED, log)
    # Rows alone would give a third of this. The widest of several groupings errs on the safe side.
    assert 0.95 < (found.high - found.value) / (2 * rewards.mean(1).std() / 60**0.5) < 1.3


def test_what_the_log_never_or_hardly_tried_is_doubted():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    doubted(
        "seldom or never gave (True|False)",
        positives,
        mf.AgentTransitions(x, x[:, 1] > 0, x.sum(1)),
    )
    doubted("a few rows", EVERYONE, mf.AgentTransitions(x[:, :1], np.arange(3000) < 5, x[:, 1]))


def test_a_small_arm_without_events_does_not_prove_harm():
    rows = np.arange(600)
    log = mf.AgentTransitions(
        np.zeros((600, 1)), rows < 25, rows >= 570
    )  # Fisher's test: p = 0.63.
    assert holds(mf.evaluate(EVERYONE, log, baseline=NOBODY), 0, 0.1)


def test_a_huge_log_is_sampled(monkeypatch):
    monkeypatch.setattr(agent_log, "_MOST_ROWS", 6000)
    monkeypatch.setattr(agent_log, "_AT_ONCE", 1000)
    found = mf.evaluate(lambda x: x[:, 0] < 2, customers(), gamma=0.7, leaving=0)
    assert holds(found, value_of([1, 1, 0], 0.7, 0), 0.9)
    assert "a sample of 3,000 rows" in found.method


@pytest.mark.parametrize("leaving", [None, -2, "ignore"])
def test_returns_count_delayed_effects_and_leaving(leaving):
    gain = mf.evaluate(
        EVERYONE, customers(), baseline=lambda x: x[:, 0] < 2, gamma=0.7, leaving=leaving
    )
    first, second = (value_of(calls, 0.7, leaving or 0) for calls in ([1, 1, 1], [1, 1, 0]))
    assert holds(gain, first - second, 1)
    assert gain.value == pytest.approx(first - second, abs=0.1)
    assert [gain.policy.value, gain.baseline.value] == pytest.approx([first, second], abs=0.2)


def test_shares_that_never_varied_vouch_only_for_like_shares():
    log = customers(count=400, variation=0)
    assert not doubted("stayed near 3", EVERYONE, log, gamma=0.5).trusted
    assert mf.evaluate(lambda x: x[:, 0] == 1, log, gamma=0.5).trusted


def test_a_budget_binds_in_the_population_that_the_policy_makes():
    mood, calls = np.random.default_rng(0).integers([[3], [2]], size=(2, 300))
    warm_first = mf.AgentTransitions(mood[:, None], calls, calls * (1.0 + (mood == 1)))
    model = mf.MeanFieldControl(costs={1: 1}, budget=0.15).fit(warm_first)
    shares, truth = agents.FIRST, 0.0
    for step in range(30):
        called = min(shares[1], 0.15 * shares.sum())
        joint = np.column_stack([shares - [0, called, 0], [0, called, 0]])
        truth += 0.7**step * (joint * agents.REWARDS).sum()
        shares = np.tensordot(joint, agents.MOVES, 2)[:3]

    def by_rank(x):
        return (x[:, 0] != 1).argsort(kind="stable").argsort() < 0.15 * len(x)

    log = customers(count=800)
    for policy in model, by_rank:  # In the logged populations, either would give 0.15 less.
        assert mf.evaluate(policy, log, gamma=0.7, leaving=0).value == pytest.approx(
            truth, abs=0.07
        )


@pytest.mark.parametrize("has_agent_rewards", [True, False])
def test_where_agents_crowd_each_other_the_model_adds_its_marked_estimate(has_agent_rewards):
    def log(seed):
        given = roads.arrays(seed=seed)
        rewards = given["rewards"] if has_agent_rewards else given["rewards"].mean(1)
        return mf.AgentTransitions(**given | {"rewards": rewards})

    model = roads.fit(log(0))
    gain = doubted("planned in", model, log(1), baseline=mf.LOGGED)
    assert gain.baseline.value == pytest.approx(roads.arrays(seed=1)["rewards"].mean(), abs=1e-5)
    fast = model.predict_proba(roads.DRIVERS)[0, :, 0]
    truth = -np.mean(fast * (fast.mean() + roads.DRIVERS.ravel()) + 1 - fast)
    assert gain.policy.low < truth < gain.policy.high
    assert gain.policy.value == pytest.approx(truth, abs=0.05)
    if has_agent_rewards:
        doubted("Agents affect each other", mf.Constant("fast"), log(1), gamma=0)
    else:
        with pytest.raises(mf.InputError, match="give each agent's reward"):
            mf.evaluate(mf.Constant("fast"), log(1), gamma=0)


def test_a_model_is_refitted_on_the_log_that_it_has_seen(tmp_path):
    log = trial(1500)
    mf.MeanFieldControl().fit(log).save(tmp_path / "model.mf")
    model, order = mf.load(tmp_path / "model.mf"), np.random.default_rng(0).permutation(1500)
    x, actions, rewards = log.states.values[order], log.actions[order], log.rewards[order]
    seen = mf.evaluate(model.predict, mf.AgentTransitions(x, actions, rewards), baseline=NOBODY)
    fresh = mf.evaluate(model, trial(1500, seed=1), baseline=NOBODY)
    assert ("cross-fitted" in seen.method, "held-out" in fresh.method) == (True, True)
    assert holds(seen, 0.5, 0.2)
    doubted("with other rewards", model, mf.AgentTransitions(x, actions, 100 * rewards))


@pytest.mark.parametrize("levels", [None, 8])
def test_shared_rows_are_told_from_rows_that_repeat_by_chance(levels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40_000, 3)) if levels is None else rng.integers(levels, size=(40_000, 3))
    whole = mf.AgentTransitions(x, rng.integers(2, size=40_000), rng.integers(2, size=40_000))
    parts = (whole.take(np.arange(first, first + 20_000)) for first in (0, 12_000, 20_000))
    own, overlapping, fresh = (Tally.of(each, each.states, each.labels) for each in parts)
    assert [own.shares_rows(each) for each in (own, overlapping, fresh)] == [True, True, False]


def test_a_function_gets_named_columns_and_may_answer_in_any_usual_form():
    def labels(people):
        return np.where((people.age >= 50) & (people.home == "rents"), "letter", "none")

    def chances(people):
        return pd.get_dummies(pd.Series(labels(people)))[["none", "letter"]]

    def oldest_first(people):
        return pd.Series(labels(people)).loc[people.sort_values("age").index]

    log = voters(1500)
    gain = mf.evaluate(labels, log, baseline=lambda people: "none")
    people = voter_table(1500)
    chosen = people[labels(people) == "letter"]
    means = chosen.groupby("arm").votes.mean()
    assert gain.value == pytest.approx((means.letter - means.none) * len(chosen) / 1500, abs=0.01)
    for each in chances, oldest_first:
        assert mf.evaluate(each, log).value == pytest.approx(gain.policy.value, abs=0.002)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (mf.Constant("post"), {}, "there is no action 'post'"),
        (lambda x: x[:5, 0] > 0, {}, "for 150 agents; give a label for each"),
        (lambda x: x[:, 0] + 0.5, {}, "the policy chose"),
        (lambda x: pd.DataFrame(x, columns=["mood"]), {}, "the column 'mood'"),
        (NOBODY, {"gamma": None}, "gamma is needed"),
        (NOBODY, {"horizon": 3}, "without a horizon"),
        (NOBODY, {"leaving": "never"}, "leaving is 'never'"),
    ],
)
def test_bad_arguments_are_refused(policy, options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.evaluate(policy, customers(2, 2), **{"gamma": 0.5, "leaving": 0} | options)


def test_constants_and_functions_run_in_a_simulator():
    env = mf.envs.make("contagion", gamma=0.3, agents=30)
    env.state_names = ["is_ill", "is_immune", "frailty"]

    def value(policy):
        return mf.evaluate(policy, env, episodes=3).value

    assert value(mf.Constant("stay at home")) == value(mf.Constant([1] * 30))
    # This one takes a batch of populations, and gives a row of levers for each.
    as_levers = value(lambda populations: populations[:, :, 0])
    assert value(lambda people: np.where(people.is_ill, "stay at home", "go out")) == as_levers
    assert as_levers != value(mf.Constant(0))
    with pytest.raises(AttributeError, match="'DataFrame' object has no attribute 'age'"):
        value(lambda people: people.age > 60)
