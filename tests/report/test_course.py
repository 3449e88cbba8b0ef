"""The course over time, against a linear system whose actions cost at once and pay two steps later."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.config import Config
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import as_policy
from mf_scale.report.course import Course
from mf_scale.report.lags import effects_by_lag
from tests.report.test_report import Page

LABELS = np.array(["<i>idle", "_$\\push{$"])
TRUE_EFFECT = np.array([-2, 0, 5, 3.5, 2.45, 1.715])


def step(level, earlier, action):
    """The mean of the reward, and of the next level."""
    return 100 + 5 * level - 2 * action, 0.7 * level + earlier - 0.5


def simulated(runs, steps, chance=lambda hidden: 0.4, harm=0.0):
    """Agents, levels, actions, rewards and chances, by run and step. No column shows `hidden`."""
    rng, rows = np.random.default_rng(0), []
    level, earlier = rng.normal(size=runs), np.full(runs, 0.5)
    for _ in range(steps + 1):
        hidden = rng.choice([-1, 1], runs)
        action = (rng.random(runs) < chance(hidden)).astype(int)
        reward, mean = step(level, earlier, action)
        agents = 50 + 10 * (level[:, None, None] + 0.4 * rng.normal(size=(runs, 20, 1)))
        own = np.where(action, chance(hidden), 1 - chance(hidden))
        rows.append(
            (agents, level, action, reward + harm * hidden + rng.normal(size=runs) / 2, own)
        )
        level, earlier = mean + 0.2 * rng.normal(size=runs), action
    return [np.stack(each, 1) for each in zip(*rows, strict=True)]


def logged(agents, actions, rewards, kept=None, allowed=None, **columns):
    kept = np.ones_like(rewards[:, 1:], bool) if kept is None else kept
    before, after = (
        mf.Populations(agents[:, k][kept], allowed=None if allowed is None else allowed[:, k][kept])
        for k in (slice(-1), slice(1, None))
    )
    columns = {name: each[:, :-1][kept] for name, each in columns.items()}
    own = actions[:, :-1][kept], rewards[:, :-1][kept]
    return mf.Transitions(before, *own, after, episodes=kept.nonzero()[0], **columns)


def without_dynamics(log, **options):
    """As much of an assessment as the log alone gives."""
    data = EvaluationData.of(log, Config.parse({"gamma": 0.8, "features": 8, **options}), None)
    return SimpleNamespace(
        data=data,
        fitted=SimpleNamespace(model=None, balancing=Balancing(data)),
        choices=as_policy(mf.Constant(log.actions[0])).choices(data),
        sample=SimpleNamespace(rows=np.arange(len(log)), telling_traits=list),
    )


def covers(effect, truth):
    """Within three standard errors."""
    return (np.abs(effect.logged - truth) < 1.5 * effect.margins).all()


@pytest.fixture(scope="module")
def system():
    return simulated(20, 20)


@pytest.fixture(scope="module")
def found(system):
    agents, _, actions, rewards, _ = system
    log = logged(agents, LABELS[actions], rewards)
    with pytest.warns(mf.DataWarning, match="The policy may be poor"):
        model = mf.MFFQI(0.8, features=16, device="cpu").fit(log)
    return mf.assess(model, log)


def test_a_delay_shows_at_its_lag_with_its_size(found):
    (effect,) = effects_by_lag(found)
    assert (effect.reference, effect.action) == tuple(LABELS)
    assert_allclose(effect.modelled, TRUE_EFFECT, atol=0.4)
    assert covers(effect, TRUE_EFFECT)
    assert effect.margins[:3].max() < 0.7
    (axes,) = mf.plots.effects(found).axes
    assert_array_equal(axes.containers[0][0].get_ydata(), effect.logged)
    assert any(np.array_equal(line.get_ydata(), effect.modelled) for line in axes.lines)


def test_the_forecasts_are_those_of_the_true_system(system, found):
    _, levels, actions, rewards, _ = system
    course = Course.of(found)
    runs = course.rows[:, 0] // 20
    assert [each.name for each in course.series] == ["reward", "mean of column 0"]
    assert_array_equal(course.series[0].values, rewards[runs, :-1])

    def errors(forecast, taken):
        """The system is linear, so the actions' shares give its true means."""
        level, earlier, truth = levels[runs, 0], 0.5, []
        for action in taken.T:
            reward, following = step(level, earlier, action)
            truth.append([reward, 50 + 10 * level])
            level, earlier = following, action
        misses = forecast.values.mean(3) - np.transpose(truth, (1, 2, 0))
        return np.sqrt(np.square(misses).mean((1, 2)))

    assert (errors(course.predicted, actions[runs, :-1]) < [0.6, 1.2]).all()
    rule = as_policy(lambda agents: LABELS[1 * (agents.mean((1, 2)) < 50)])
    ruled = Course.of(replace(found, choices=rule.choices(found.data))).steered
    assert (errors(ruled, ruled.regions.mean(2)) < [0.6, 1.2]).all()
    assert (ruled.regions == (ruled.values[1] < 50))[np.abs(ruled.values[1] - 50) > 3].mean() > 0.97
    # The learned policy gains about 6 a step by pushing past nearly all logged levels.
    assert (pushes := course.steered.regions.mean(2)).mean() > 0.8
    assert errors(course.steered, pushes)[0] < 1

    # Shocks add up to a variance of 0.04 / (1 - 0.49), and then comes the noise of a step's own.
    late = np.sqrt(np.array([25, 100]) * 0.04 / 0.51 + [0.25, 16 / 20])
    assert_allclose(course.predicted.values[:, :, 10:].std(3).mean((1, 2)), late, rtol=0.2)
    figure = mf.plots.episodes(found)
    names = [(text.get_text(), text.get_parse_math()) for text in figure.legends[1].texts]
    assert names == [(label, False) for label in LABELS]
    assert_allclose(figure.axes[0].lines[1].get_ydata(), course.predicted.values[0, 0].mean(1))


def test_a_rule_is_weighed_where_it_would_lead_and_not_where_the_log_went(system, found):
    levels, rows = system[1][:, :-1].ravel(), np.arange(400)
    chances = (np.tile([1 - share, share], (400, 1)) for share in (0.25, 0.55))
    rarely, often = (found.fitted.model.time_at(rows, each) @ levels for each in chances)
    # A push raises the level two steps later, and then fades by 0.7 a step.
    assert often - rarely == pytest.approx(0.3 * 0.8**2 / (1 - 0.8 * 0.7), rel=0.2)


def test_a_forecast_sees_nothing_after_its_start(found, monkeypatch):
    before, model = Course.of(found).predicted.values[0], found.fitted.model
    is_later = torch.arange(400)[:, None] % 20 > 0
    monkeypatch.setattr(model, "seen", [model.seen[0] + is_later, None])
    monkeypatch.setattr(model, "states", [model.states[0] + 1, None])
    assert_array_equal(Course.of(found).predicted.values[0], before)


def text_of(assessment, path):
    """Other tests draw the pictures, which is slow."""
    with mock.patch("mf_scale.report.page._picture", return_value="picture"):
        assessment.save(path)
    return " ".join(Page(path).text.split())


def test_the_page_says_what_was_tested(found, tmp_path):
    text = text_of(found, tmp_path / "report.html")
    assert "for an operator who saw more than the log shows" in text
    assert "the share of the policy's runs that take each action" in text
    assert Page(tmp_path / "report.html").links == ["picture"] * 7


def test_logged_chances_remove_what_the_operator_knew():
    agents, _, actions, rewards, chances = simulated(100, 12, lambda hidden: 0.4 + 0.25 * hidden, 3)
    (misled,) = effects_by_lag(without_dynamics(logged(agents, actions, rewards)))
    assert misled.logged[0] - misled.margins[0] > 0
    log = logged(agents, actions, rewards, propensities=chances)
    (effect,) = effects_by_lag(without_dynamics(log))
    assert effect.modelled is None
    assert covers(effect, TRUE_EFFECT)
    assert effect.logged[0] + effect.margins[0] < 0


def test_an_ending_loses_the_later_rewards_and_a_cut_off_does_not():
    agents, _, actions, rewards, _ = simulated(300, 4, lambda _: 0.3)
    ends = actions == 1
    kept = (ends.cumsum(1) == ends)[:, :-1]
    log = logged(agents, actions, 1 + 0 * rewards, kept, terminals=ends)
    (effect,) = effects_by_lag(without_dynamics(log))
    assert_allclose(effect.logged, [0, -1, -0.7, -0.49, np.nan, np.nan], atol=0.08)
    assert len(effects_by_lag(without_dynamics(log, gamma=1, horizon=3))[0].logged) == 3


def test_actions_are_compared_only_where_both_are_allowed():
    agents, _, actions, *_ = simulated(60, 10)
    is_barred = np.random.default_rng(1).random(actions.shape) < 0.3
    actions, allowed = actions * ~is_barred, np.stack([is_barred | True, ~is_barred], axis=2)
    log = logged(agents, actions, 1.0 * actions - 9 * is_barred, allowed=allowed)
    assert effects_by_lag(without_dynamics(log))[0].logged[0] == pytest.approx(1)


def test_a_dial_is_compared_by_its_regions():
    agents, dial = simulated(40, 10)[0], np.random.default_rng(1).random((40, 11))
    log = logged(agents, dial, 4 * np.roll(dial, 1, axis=1), propensities=np.ones_like(dial))
    found = without_dynamics(log)
    labels, effects = found.data.actions.region_labels.tolist(), effects_by_lag(found)
    gaps = [labels.index(each.action) - labels.index(each.reference) for each in effects]
    assert len(gaps) == 3
    assert_allclose([each.logged[1] for each in effects], gaps, atol=0.25)


def test_one_long_run_is_shown_in_stretches():
    agents, _, actions, rewards, _ = simulated(1, 50)
    course = Course.of(without_dynamics(logged(agents, actions, rewards)))
    assert (course.ages.tolist(), course.predicted) == ([0, 20, 40], None)
    assert_array_equal(course.series[0].values.ravel(), [*rewards[0, :-1], *[np.nan] * 10])


def test_what_cannot_be_drawn_is_explained(found, tmp_path):
    agents, _, actions, rewards, _ = simulated(60, 1)
    apart = without_dynamics(logged(agents, actions, rewards))
    assert np.isfinite(effects_by_lag(apart)[0].logged).tolist() == [True] + [False] * 5
    with pytest.raises(mf.InputError, match="no successive steps"):
        mf.plots.episodes(replace(found, data=apart.data, fitted=apart.fitted))
    log = logged(agents, 0 * actions, rewards)
    constant = mf.assess(mf.MFFQI(0.0, features=8, backup="log").fit(log), log)
    text = text_of(constant, tmp_path / "report.html")
    assert "without being logged is left out" in text
    assert "No episodes are drawn: the log has no successive steps" in text
    assert "No effects are drawn: the log seldom or never takes two different actions" in text
