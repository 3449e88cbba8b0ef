"""The simple rule: that it is found, and that it does what it prints."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.data.names import UNNAMED
from mf_scale.estimators.rule import Clause, Condition
from mf_scale.evaluation import offline
from mf_scale.model.statistics import column_statistics
from mf_scale.report.distilling import distil
from mf_scale.report.sample import ReportSample
from mf_scale.report.thresholds import Search, relevant
from mf_scale.report.traits import Trait
from tests import remembering, sample_table, samples
from tests.saved import cases
from tests.storage.test_released_files import assert_same, stopped


def prepared(model, data):
    policy = model.__policy__()
    options = {"gamma": model.gamma, "device": "cpu", "memory": "auto"}
    return policy, offline.prepared([policy], data, None, **options)


def distilled(model, data):
    policy, log = prepared(model, data)
    return distil(policy, policy.choices(log), log, None), log


def rule_of(*clauses, labels=("a", "b", "c"), widths=(2, 0)):
    return mf.Rule(clauses, np.array(labels), None, None, UNNAMED, widths, 0.9, None, "refuse")


def searched(columns, values, size):
    """The thresholds, among 40 columns of noise, for actions that have these values."""
    count, regrets = len(values), values.max(1, keepdims=True) - values
    table = [*columns, *np.random.default_rng(1).normal(size=(40, count))]
    traits = [Trait("", each, "context", k) for k, each in enumerate(table)]
    kept = relevant(traits, regrets, np.arange(count))
    assert {each.column for each in kept} == set(range(len(columns)))
    search = Search(kept, regrets, np.ones(count) / count)
    return [{each[1:] for each in own} for own in search.plainest([*search.candidates()][size])]


def test_three_thresholds_that_gain_only_together():
    rng = np.random.default_rng(0)
    hour, heat = rng.integers(24, size=2000) * 1.0, rng.uniform(10, 40, 2000)
    gain = np.where((hour >= 17) & (hour <= 20) & (heat > 30), 1.0, -1.0)
    found = searched([hour, heat], np.c_[0 * gain, gain], 3)
    assert found == [{(0, True, 16), (0, False, 20), (1, True, 30)}, set()]


def test_a_costly_mistake_outweighs_many_cheap_ones():
    level = np.random.default_rng(0).uniform(0, 1, 2000)
    gain = np.select([level > 0.9, level > 0.4], [10, -2], 0.01)  # Accuracy would cut at 0.4.
    assert searched([level], np.c_[0 * gain, gain], 1) == [{(0, True, 0.9)}, set()]


@pytest.mark.parametrize(("edge", "expected"), [(0.31, 0.3), (-0.01, 0), (0.66, 0.65)])
def test_a_threshold_is_rounded_as_far_as_is_free_and_none_is_idle(edge, expected):
    level = np.random.default_rng(0).uniform(-1, 1, 2000)
    (((_, _, threshold),), _) = searched([level], np.c_[0 * level, level - edge], 3)
    assert threshold == expected


def test_means_and_spreads_are_exact_across_blocks():
    rng = np.random.default_rng(0)
    groups = [rng.normal(1e9, size=(size, 64)) for size in rng.integers(1, 5000, 12)]
    weights = [np.arange(len(each)) % 3 + 1.0 for each in groups]
    found = column_statistics(
        mf.Populations(groups, weights=np.concatenate(weights)), range(2, 12), [1]
    )
    copies = [each[:, 1].repeat(w.astype(int)) for each, w in zip(groups, weights, strict=True)][2:]
    assert_allclose(
        found[..., 0], [[*map(f, copies)] for f in (np.mean, np.std)], atol=1e-6, rtol=0
    )


def test_a_rule_does_what_it_prints_even_on_a_threshold():
    share, wide = Condition("share", 0, True, 0.3), Condition("spread", 1, False, -0.0)
    rule = rule_of(
        Clause((share,), (0, 2, 1), 2), Clause((wide,), (1, 0, 2)), Clause((), (2, 1, 0))
    )
    assert str(rule).splitlines() == [
        "If the share with column 0 is above 30%: 'a'; if that is not allowed, 'c'.",
        "Otherwise, if the spread of column 1 is at most 0: 'b'.",
        "Otherwise: 'c'.",
    ]
    ones, varies = np.array([[4], [3], [3]]), np.array([[0], [0], [1]])
    crowds = np.dstack([np.arange(10) < ones, 0.1 + varies * np.arange(10)])
    assert rule.predict(crowds).tolist() == ["a", "b", "c"]
    allowed = [[0, 1, 1], [0, 0, 1], [1, 1, 0]]
    assert rule.predict(crowds, allowed=allowed).tolist() == ["c", "c", "b"]
    assert rule.predict(mf.Populations(crowds, allowed=allowed)).tolist() == ["c", "c", "b"]
    for bad, cause in [
        ({"populations": crowds[..., :1]}, "populations has 1 columns"),
        ({"context": [1, 2, 3]}, "context has 1 columns"),
        ({"populations": crowds * [1, np.nan]}, "population 0, agent 0, column 1 is NaN"),
        ({"allowed": np.zeros((3, 3))}, "forbids every action"),
    ]:
        with pytest.raises(mf.InputError, match=cause):
            rule.predict(**{"populations": crowds} | bad)


def test_a_rule_in_a_simulator_is_worth_what_the_same_function_is():
    env = mf.envs.make("herding", gamma=0.5, agents=20)
    (width,) = env.reset()[0].shape[1:]
    clauses = Clause((Condition("mean", 0, True, 0.2),), (0, 1)), Clause((), (1, 0))
    rule = rule_of(*clauses, labels=(0, 1), widths=(width, 0))
    found, expected = (
        mf.evaluate(each, env, gamma=0.5, episodes=4).value
        for each in (rule, lambda crowds: (crowds[..., 0].mean(1) <= 0.2) * 1)
    )
    assert found == pytest.approx(expected)
    logged = mf.collect(env, rule, n=10)
    assert_array_equal(logged.actions, logged.states.means("column 0") <= 0.2)


def town(seed):
    """Past 30% ill, closing is best and masks come next. At weekends it is best to do nothing."""
    rng, count = np.random.default_rng(seed), 400
    share = rng.uniform(0, 0.6, count)
    is_weekend, may_close = rng.random((2, count)) < [[0.3], [0.6]]
    act = np.array(["masks", "nothing", "close"])[rng.integers(2 + may_close)]
    gain = np.select([act == "close", act == "masks"], [2, 1]) * np.where(
        is_weekend, -0.3, share - 0.3
    )
    day = np.where(is_weekend, "weekend", "weekday")
    steps = pd.DataFrame({"act": act, "gain": gain, "day": day, "may": may_close})
    table = steps.loc[steps.index.repeat(50)].reset_index(names="t")
    ill = np.tile(np.arange(0.5, 50) / 50, count) < share.repeat(50)
    return table.assign(ill=ill, age=rng.normal(40, 10, len(table)))


def read_town(table):
    roles = {"step": "t", "action": "act", "reward": "gain", "allowed": {"close": "may"}}
    return mf.read_table(table, state=["age", "ill"], context="day", **roles)


def test_a_rule_for_a_table_with_masks(tmp_path):
    data = read_town(town(0))
    distilled(samples.on_the_log(0, features=32).fit(data), data)[0].rule.save(tmp_path / "rule.mf")
    assert (tmp_path / "rule.mf").stat().st_size < 3000
    rule, table = mf.load(tmp_path / "rule.mf"), town(1)
    assert re.fullmatch(
        r"If (?=.*the share with ill is above 30%)(?=.*day is (not 'weekend'|'weekday')).*: "
        r"'close'; if that is not allowed, 'masks'.\nOtherwise: 'nothing'.",
        str(rule),
    )
    steps = table.groupby("t").agg({"ill": "mean", "day": "first", "may": "first"})
    acts = (steps.ill > 0.3) & (steps.day == "weekday")
    expected = np.where(acts, np.where(steps.may, "close", "masks"), "nothing")
    assert_array_equal(rule.predict(table[table.columns[::-1]]), expected)
    value = mf.evaluate(rule, fresh := read_town(table))
    assert value.trusted
    assert value.low < 0.7 * 0.075 * 1.6 < value.high  # Weekdays, the excess share, and its price.
    with pytest.raises(mf.InputError, match="a rule needs the agents"):
        mf.evaluate(rule, mf.embed(fresh, features=8))


def test_a_rule_for_levers():
    rng = np.random.default_rng(0)
    centres, actions = rng.uniform(-1, 1, 300), np.c_[rng.random(300), rng.integers(2, size=300)]
    crowds = centres[:, None, None] + 0.1 * rng.normal(size=(300, 10, 1))
    rewards = actions[:, 1] * centres - (actions[:, 0] - 0.7) ** 2
    data = mf.Transitions(crowds, actions, rewards, crowds)
    space = Tuple([Box(0, 1, (1,), float), Discrete(2)])
    rule = distilled(samples.on_the_log(0, action_space=space, features=16).fit(data), data)[0].rule
    probes = np.array([-0.5, 0.5]).reshape(2, 1, 1)
    assert_allclose(found := rule.predict(probes), [[0.7, 0], [0.7, 1]], atol=0.1)
    assert all(f"lever 0={a:g}, lever 1={b:g}." in str(rule) for a, b in found)
    assert_allclose(rule.predict(probes, allowed=[[1, 0]] * 2), [[0.7, 0]] * 2, atol=0.1)


def test_a_rule_gets_no_credit_for_its_models_luck():
    """No action matters, so held-out rows must show no gain, though the model's own rows do."""
    gains = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        crowds, rewards = rng.normal(size=(200, 1, 2)), rng.normal(size=200)
        data = mf.Transitions(crowds, rng.integers(4, size=200), rewards, crowds)
        options = samples.FIXED | {"ridge": 0.01, "pessimism": 0}
        policy, log = distilled(mf.MFFQI(0, **options).fit(data), data)
        choices, states = policy.choices(log), log.steps.state
        for chosen in (choices.own[states], choices.at(states, log.fold)):
            gains.append(rewards[chosen.argmax(1) == log.action].mean() - rewards.mean())
    seen, held_out = np.reshape(gains, (-1, 2)).mean(0)
    assert held_out < seen / 2
    assert seen > 0.2


def test_the_report_shows_what_a_model_does_after_the_logged_history():
    model, table = remembering.of_table(), remembering.delayed_frame()
    sample = ReportSample.of(*prepared(model, sample_table.read(table)))
    remembered = model.predict(table := table[table.t < 30])[sample.rows]
    with pytest.warns(mf.DataWarning, match="without its history"):
        alone = model.predict(table.drop(columns="act"))[sample.rows]
    assert_array_equal(sample.decisions.action, remembered)
    assert (remembered != alone).any()


@pytest.mark.parametrize("path", stopped("rules"))
def test_a_saved_rule_says_and_does_the_same(path):
    recorded = json.loads((path.parents[1] / "answers.json").read_text())[f"rules/{path.stem}"]
    found = cases.rule_answers(path.parents[1], mf.load(path), cases.RULES[path.stem])
    assert_same(found, recorded, atol=0)
