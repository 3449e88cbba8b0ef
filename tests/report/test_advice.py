"""The decision and the verdict that follow from some gains."""

from types import SimpleNamespace

import numpy as np
import pytest

from mf_scale.evaluation.results import MODEL, NOISE, Estimate, Evaluation
from mf_scale.report.advice import advise, advise_logging, decide, verdict
from mf_scale.report.experiment import Experiment, needs_trial


def gain(value, reach, name="the logging policy", doubts=()):
    baseline = Evaluation(name, -value, -value, -value, "")
    return Evaluation("", value, value - reach, value + reach, "", list(doubts), baseline=baseline)


class Steps(list):
    episode, terminal = np.arange(20).repeat(50), np.zeros(1000, bool)


def experiment(gain, explored=0.6, handicap=0, gamma=0.95):
    """For 20 episodes of 50 steps, where random actions are worth 8 less than the operator's."""
    data = SimpleNamespace(steps=Steps(range(1000)), endless_gamma=gamma, horizon=None)
    return Experiment.of(gain, data, np.array([[1 - explored / 2, explored / 2]]), 8, handicap)


@pytest.mark.parametrize(
    ("gains", "decision", "words"),
    [
        ([gain(2, 1), gain(0, 1, "always 0")], "deploy", "Deploy"),
        ([gain(2, 1), gain(-2, 1, "always 0")], "do not deploy", "always 0 does better"),
        ([gain(2, 1), gain(-2, 1, "always 0", ["far"])], "deploy", "Deploy"),
        ([gain(-2, 1)], "do not deploy", "Keep the present"),
    ],
)
def test_a_settled_decision(gains, decision, words):
    assert decide(gains) == decision
    assert words in advise(gains)


def test_an_unproven_gain_that_is_clearly_small_is_settled():
    assert decide([gain(0.1, 0.3)], least_gain=0.3) == "log more"
    assert decide([gain(0.1, 0.3)], least_gain=0.5) == "do not deploy"
    assert decide([gain(0.2, 0.1)], least_gain=0.5) == "deploy"
    assert "It gains 0.4 at most" in advise([gain(0.1, 0.3)])


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (gain(2, 1, doubts=["far"]), "15% of the actions replaced"),
        # (2 * 2.8 / 1.96) ** 2 is 8.2, so for a gain of 1 the log must grow by seven times its size.
        (gain(1.5, 2), "140 more episodes of 50 steps, acting as before"),
        (gain(-1.5, 2), "140 more episodes"),
    ],
)
def test_what_to_log(found, words):
    assert decide([found]) == "log more"
    assert words in advise_logging(found, experiment(found))


@pytest.mark.parametrize(
    ("cause", "more", "expected"),
    [
        ("dynamics", {}, False),
        (NOISE, {}, True),
        (MODEL, {}, True),
        ("dynamics", {"harms": np.array([2])}, True),
        ("dynamics", {"widening": 1.6}, True),
    ],
)
def test_errors_that_outlast_more_rows_need_a_trial(cause, more, expected):
    errors = Estimate("", 0, np.zeros(9), {cause: np.ones(1)}, "", [], "", **more)
    assert needs_trial(gain(1, 2), errors) == expected


def test_a_trial_is_large_enough_to_tell_no_gain_from_the_least_that_matters():
    data = SimpleNamespace(steps=Steps(range(1000)), endless_gamma=0.95, horizon=None)
    found = Experiment.trial(gain(0, 2), data, scatter=4, least_gain=1, loss_at_random=8)
    error = 4 * np.sqrt(2 / (found.episodes / 2))
    assert (1 / error, found.steps) == (pytest.approx(3, rel=0.02), 60)
    assert found.cost == pytest.approx(found.episodes / 2 * 60 * 0.4)
    assert Experiment.trial(gain(0, 2), data, 4, 1, 8, done=200).episodes == 380


def test_new_episodes_are_no_longer_than_a_value_looks_ahead():
    assert experiment(gain(1.5, 2), gamma=0.7)[:2] == (700, 10)
    # They are 90% of the rows, but the logging policy's value is a mean over the starts.
    found = experiment(gain(1, 2), explored=0.04, gamma=0.7)
    assert found.handicap == pytest.approx(0.15 * 8 * 900 / 920)


def test_a_narrow_log_needs_random_actions_and_they_have_a_price():
    found = experiment(gain(1, 2), explored=0.04)
    assert found.exploration == 0.15
    steps = found.episodes * 50
    assert found.cost == pytest.approx(0.15 * steps * 0.4)  # A random step loses a twentieth of 8.
    assert found.handicap == pytest.approx(0.15 * 8 * steps / (1000 + steps))
    assert "15% of the actions" in str(found)


def test_logging_as_before_keeps_an_earlier_handicap():
    assert str(experiment(gain(1, 2), handicap=0.4)).endswith("assess with handicap=0.4.")


def test_the_verdict_compares_with_the_best_constant_and_not_the_least_certain():
    gains = [gain(2, 1), gain(3, 4, "always 0"), gain(1, 0.5, "always 1")]
    assert verdict(gains, 2).endswith("over always 1, but is not clearly better than always 0.")
    gains.append(gain(0.2, 0.1, "always 2", ["far"]))
    assert verdict(gains, 3).endswith("always 2, cannot be trusted.")
