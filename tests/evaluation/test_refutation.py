"""Errors of fitted dynamics that the evaluation must notice, and of a sample that lacks an event."""

import warnings
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

import mf_scale as mf
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.evaluation.refutation import Refutation
from mf_scale.evaluation.results import Estimate
from mf_scale.evaluation.saving import SEES_MORE, slow_harms
from tests import needs
from tests.dynamics.walks import chains_of, learned, runs


@pytest.mark.parametrize("size", [0, 0.5])
def test_a_late_reward_that_the_model_lacks_is_found_at_its_size(size):
    log = runs(0.05, keep=0.5)
    found, follows = learned(log), ~chains_of(log).is_first
    problem = AnchorProblem.of(found.log, found.model.dynamics, 0.9)
    is_known = follows.unfold(0, 3, 1).all(1)
    found.log.rewards[3:] += size * log.action[:-3] * is_known[1:]
    test, values = (
        Refutation(found, problem, follows, 0.9),
        torch.zeros_like(problem.anchors[:, :1]),
    )
    # Always taking action 1 takes it five more times than the log does, in ten steps.
    missed = test.missed(values, values.new_tensor([0, 10])).sum()
    assert missed == pytest.approx(5 * size * 0.81**3, abs=0.25)


def test_a_deadline_without_a_discount():
    found = mf.evaluate(mf.Constant(1), needs.log(False), gamma=1, horizon=4)
    first = needs.log(False).states[:10].means("column 0").mean()
    assert found.value == pytest.approx(0.3 * first * (1 - 0.8**4) / 0.2 - 4 * 0.3, abs=0.4)


def test_no_event_in_a_few_hundred_tries_allows_the_exact_bound():
    rng, count = np.random.default_rng(2), 1500
    users, items = rng.normal(size=(count, 5, 1)), rng.integers(5, size=count)
    clicks = (rng.random(count) < 0.005) * (items > 0) * 1.0
    log = mf.Transitions(users, items, clicks, users, np.ones(count, bool))
    exact = stats.binomtest(0, int((items == 0).sum())).proportion_ci().high
    assert mf.evaluate(mf.Constant(0), log, gamma=0.0).high == pytest.approx(exact, rel=0.25)


def serviced(choose, episodes, rng, wears=True):
    """A service costs 1. Without enough of them, unseen wear passes a limit and costs 3 a step."""
    level, wear, rows = rng.normal(size=episodes), np.zeros(episodes), []
    for _ in range(61):
        agents = level[:, None, None] + rng.normal(size=(episodes, 40, 1))
        actions = choose(agents)
        rows.append(
            (agents, actions, level - actions - 3 * wears * (wear > 9), np.arange(episodes))
        )
        level, wear = (
            0.5 * level + 0.9 * rng.normal(size=episodes),
            (wear + 1 - 2 * actions).clip(0),
        )
    return list(map(np.concatenate, zip(*rows, strict=True)))


@pytest.mark.parametrize(
    ("follows_the_level", "has_dynamics"), [(True, True), (False, True), (False, False)]
)
def test_a_saving_that_the_log_never_tried_is_not_taken_for_granted(
    follows_the_level, has_dynamics, monkeypatch
):
    if not has_dynamics:
        monkeypatch.setattr("mf_scale.evaluation.offline.MOST_GAMMA", 0)
    rng = np.random.default_rng(0)

    def operator(agents):
        level = agents.mean((1, 2)) * follows_the_level
        return ((level > -0.8) ^ (rng.random(len(agents)) < 0.15)).astype(int)

    def sparing(agents):
        return (agents.mean((1, 2)) > 0.7).astype(int)

    *columns, episodes = serviced(operator, 25, rng)
    log = mf.Transitions.from_trajectories(*columns, episodes=episodes)
    gain = mf.evaluate(sparing, log, gamma=0.95, baseline=mf.LOGGED)
    own, logged = (
        serviced(each, 500, rng)[2].reshape(61, -1).mean(1) for each in (sparing, operator)
    )
    truth = (own - logged) @ 0.95 ** np.arange(61)
    assert truth < 0 < gain.value
    assert gain.low < 0
    assert gain.high - gain.value < (gain.value - gain.low) / 2
    assert gain.method == ("fitted dynamics" if has_dynamics else "fitted Q-evaluation")


@pytest.mark.parametrize("takes_turns", [True, False])
def test_without_dynamics_the_order_of_actions_betrays_an_operator(takes_turns, monkeypatch):
    monkeypatch.setattr("mf_scale.evaluation.offline.MOST_GAMMA", 0)
    rng, turn = np.random.default_rng(0), cycle([0, 1])

    def operator(agents):
        return (rng.random(len(agents)) < (0.8 * next(turn) + 0.1 if takes_turns else 0.5)) * 1

    *columns, episodes = serviced(operator, 15, rng, wears=False)
    log = mf.Transitions.from_trajectories(*columns, episodes=episodes)
    gain = mf.evaluate(mf.Constant(0), log, gamma=0.95, baseline=mf.LOGGED)
    assert (gain.low < 0) == takes_turns


@pytest.mark.parametrize("sees_need", [False, True])
def test_without_dynamics_an_operator_who_sees_a_lasting_cause_is_a_doubt(sees_need, monkeypatch):
    monkeypatch.setattr("mf_scale.evaluation.offline.MOST_GAMMA", 0)
    rng = np.random.default_rng(0)

    def operator(agents, need):
        return 1 * np.where(rng.random(30) < 0.8 * sees_need, need > 1.2, rng.random(30) < 0.06)

    columns = map(np.concatenate, needs.run(operator, 30, 61))
    log = mf.Transitions.from_trajectories(*columns, episodes=np.tile(np.arange(30), 61))
    with warnings.catch_warnings(action="ignore"):
        gain = mf.evaluate(mf.Constant(0), log, gamma=0.9, baseline=mf.LOGGED)
    assert (SEES_MORE in gain.doubts) == sees_need


def test_random_actions_rule_out_a_slow_harm_once_there_are_enough():
    def least_gain(episodes):
        rng = np.random.default_rng(1)
        *columns, labels = serviced(lambda x: rng.integers(2, size=len(x)), episodes, rng, False)
        log = mf.Transitions.from_trajectories(*columns, episodes=labels)
        return mf.evaluate(mf.Constant(0), log, gamma=0.95, baseline=mf.LOGGED).low

    assert least_gain(10) < 0 < least_gain(100) < 10  # Never acting saves 10.


def test_departures_count_whether_they_win_or_lose():
    log = runs(0.05, keep=0.5)  # Its two actions are taken at random.
    found = learned(log)
    problem = AnchorProblem.of(found.log, found.model.dynamics, 0.9)
    test, ones = Refutation(found, problem, ~chains_of(log).is_first, 0.9), problem.rewards**0
    q = ones * ones.new_tensor([0, 2]) * (-1) ** torch.arange(len(ones))[:, None]
    chances, visits = ones * ones.new_tensor([0, 1]), 10 * ones[:, :1] / len(ones)
    run = SimpleNamespace(chances=chances[:, :, None], q=q[:, :, None], visits=visits)
    assert test.departures(run) == pytest.approx(10 * 0.5 * 2, rel=0.1)


def test_a_slow_harm_follows_the_saving_beyond_the_sparing_stretches():
    # Episodes take a costly action at every other step, or at every fourth.
    action = torch.cat([torch.arange(2000) % each == 0 for each in (2, 4)]).long()
    region, follows = torch.eye(2).double()[action], torch.arange(4000) % 2000 > 0

    def harms(steps, gamma=0.95, gain=99):
        rewards, counts = region.new_tensor([[0, -2], [20 - steps, steps]])
        return slow_harms(region, follows, rewards, counts, gamma, gain).tolist()

    assert harms(6) == harms(1, gamma=0) == [0, 0]
    assert harms(1) == pytest.approx([0, 4 * 0.95**3 * 2 * (5 - 1)], rel=0.1)
    assert harms(1, gain=2) == pytest.approx([0, 4 * 0.95**3 * 2])


def test_splitting_a_costly_action_into_many_leaves_its_harm_as_it_was():
    actions = torch.from_numpy(np.random.default_rng(0).integers(20, size=2000))

    def harm(count):
        region = torch.eye(1 + count).double()[(1 + actions % count) * (actions < 8)]
        rewards, never = -1.0 * (torch.arange(1 + count) > 0).double(), 20 * torch.eye(1 + count)[0]
        return slow_harms(region, torch.ones(2000).bool(), rewards, never.double(), 0.95, 99).sum()

    assert harm(8) == pytest.approx(harm(1))
    assert harm(1) > 15


def test_harms_cancel_in_a_difference_only_for_the_same_action():
    ours, theirs = (
        Estimate("", 0, np.zeros(9), {}, "", [], "", harms=np.array(each))
        for each in ([5, 1], [2, 5])
    )
    gain = ours.against(theirs, 0)
    assert (gain.policy.low, gain.policy.high, gain.low, gain.high) == (-6, 0, -3, 4)


def test_a_saving_that_the_log_has_tried_is_confirmed():
    rng = np.random.default_rng(0)
    limits = np.where(np.arange(25) < 9, 0.7, -0.8)

    def operator(agents):
        explores = (rng.random(25) < 0.15) & (limits < 0)
        return ((agents.mean((1, 2)) > limits) ^ explores).astype(int)

    *columns, episodes = serviced(operator, 25, rng, wears=False)
    log = mf.Transitions.from_trajectories(*columns, episodes=episodes)
    gain = mf.evaluate(
        lambda x: (x.mean((1, 2)) > 0.7).astype(int), log, gamma=0.95, baseline=mf.LOGGED
    )
    assert 0 < gain.low < 20 * (columns[1].mean() - stats.norm.sf(0.7 / 1.05)) < gain.high
