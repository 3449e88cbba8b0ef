"""`mf.assess` where each agent has its own action."""

import json

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from tests.evaluation.agents import customers, trial, value_of, voter_table, voters

LIMITS = {"costs": {"letter": 1, "call": 1}, "budget": 0.2}


@pytest.fixture(scope="module")
def model():
    return mf.MeanFieldControl(**LIMITS).fit(voters(2000))


@pytest.fixture(scope="module")
def report(model):
    return mf.assess(model, voters(3000, seed=1))


def test_the_rivals_keep_the_budget_and_a_log_that_does_not_decides_nothing(report):
    names = [each.baseline.name for each in report.comparisons]
    assert names == [
        "the logging policy (over the limit)",
        "always 'none'",
        "'call' at random",
        "'letter' at random",
    ]
    truths = [0.2, 0.55 / 3, 0, 0.2 * 0.3, 0.2 * 0.25]
    assert all(k.low < truth < k.high for k, truth in zip(report.values, truths, strict=True))
    assert report.decision == "deploy"
    assert "beats always 'none'" in report.verdict
    assert "beats every policy without targeting" in report.verdict


def test_the_curve_is_that_of_a_ranking_by_the_true_effects(report):
    curve = report.curve
    assert curve.budget.tolist() == pytest.approx(np.linspace(0, 1, 11))
    best = np.interp(curve.budget, [0, 0.25, 1], [0, 0.25, 0.25 + 0.75 * 0.3])
    assert ((curve.low <= best) & (best <= curve.high) & curve.trusted).all()
    assert (curve.high - curve.low).max() < 0.1
    assert curve.at_random.tolist() == pytest.approx(0.3 * curve.budget, abs=0.04)
    assert curve.gain[2] == pytest.approx(report.comparisons[1].value)


def test_a_free_action_gains_without_any_budget():
    model = mf.MeanFieldControl(costs={"letter": 1}, budget=0.2).fit(voters(2000))
    first = mf.assess(model, voters(3000, seed=1)).curve.iloc[0]
    assert first.budget == first.spent == 0
    assert first.low < 0.3 < first.high  # Everyone gets a call.


def test_the_rule_names_the_columns_and_is_worth_what_its_words_are(report):
    first, *_, last = report.rule.splitlines()
    assert first.startswith("1. Give 'letter' if ")
    assert "age is above 5" in first
    assert "home is rents" in first
    assert last == "Everyone else gets 'none'."
    assert report.rule_gain.low < 0.2 < report.rule_gain.high


def test_costs_that_differ_and_who_is_eligible_bind_every_rival():
    table = voter_table(1500).query("arm != 'call'")
    table = table.assign(postage=1 + 2 * (table.age > 65), is_listed=table.age % 2)
    state = ["age", "home", "postage", "is_listed"]
    log = mf.read_table(table, state=state, action="arm", reward="votes")
    options = {"costs": {"letter": "postage"}, "total": 60, "eligible": "is_listed"}
    report = mf.assess(mf.MeanFieldControl(**options).fit(log), log)
    listed = table[table.is_listed == 1]
    at_random = 60 / listed.postage.sum() * ((listed.age >= 50) & (listed.home == "rents")).sum()
    nothing, random = (each.value for each in report.values[2:])
    assert random - nothing == pytest.approx(at_random / len(table), abs=0.006)
    assert report.rule_gain.low < 60 / len(table) < report.rule_gain.high
    assert "cross-fitted" in report.rule_gain.method
    assert "Skip those who are not eligible" in report.rule


def test_beating_a_dearer_log_decides_if_doing_nothing_cannot_be_judged():
    rng = np.random.default_rng(0)
    x, draws = rng.normal(size=(2, 3000, 1)), rng.random((2, 3000))
    tried = mf.AgentTransitions(x[0], draws[0] < 0.5, (draws[0] < 0.5) * x[0, :, 0])
    model = mf.MeanFieldControl(costs={True: 1}, budget=0.4).fit(tried)
    treated = (x[1, :, 0] > 0.3) | (draws[1] < 0.5)  # Those who gain most always got it.
    rewards = treated * x[1, :, 0] + 0.3 * rng.normal(size=3000)
    report = mf.assess(model, mf.AgentTransitions(x[1], treated, rewards))
    assert [each.trusted for each in report.comparisons[:2]] == [True, False]
    assert report.decision == "deploy"
    assert "beats the logging policy (over the limit)" in report.verdict


def test_a_function_is_assessed_over_time():
    report = mf.assess(lambda x: x[:, 0] < 2, customers(), gamma=0.7)
    assert report.advice == "Deploy the given function."
    assert report.rule == "1. Give 0 if column 0 is above 1.5.\nEveryone else gets 1."
    constants = {each.name: each.value for each in report.values}
    assert constants["always 0"] == pytest.approx(value_of([0, 0, 0], 0.7, 0), abs=0.2)
    assert report.curve is None
    with pytest.raises(mf.InputError, match="no costs"):
        mf.plots.budgets(report)
    with pytest.raises(mf.InputError, match=r"on mf\.Transitions"):
        mf.plots.columns(report)


@pytest.mark.parametrize(
    ("effect", "advice"), [(0, "Log more before you decide. Try about"), (-1, "Do not deploy")]
)
def test_a_policy_that_gains_nothing_is_not_deployed(effect, advice):
    assert mf.assess(lambda x: x[:, 0] > 0, trial(600, effect)).advice.startswith(advice)


def test_the_page_shows_the_curve_and_keeps_text_as_text(tmp_path, run):
    table = voter_table(600).replace({"letter": "<b>$x$", "rents": "<i>"})
    log = mf.read_table(table, state=["age", "home"], action="arm", reward="votes")
    mf.MeanFieldControl(costs={"<b>$x$": 1, "call": 1}, budget=0.3).fit(log).save("model.mf")
    voter_table(600, 1).replace({"letter": "<b>$x$", "rents": "<i>"}).to_csv("new.csv", index=False)
    printed = json.loads(run("report model.mf new.csv --json").out)
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<img"), "<b>" in page, "<i>" in page) == (2, False, False)
    assert f"<td>{pd.DataFrame(printed['curve']).gain[3]:.3g}</td>" in page
