"""The decision and the verdict that follow from some gains."""

import pytest

from mf_scale.evaluation.results import Evaluation
from mf_scale.report.advice import advise, verdict


def gain(value, reach, name="the logging policy", doubts=()):
    baseline = Evaluation(name, -value, -value, -value, "")
    return Evaluation("", value, value - reach, value + reach, "", list(doubts), baseline=baseline)


@pytest.mark.parametrize(
    ("gains", "noise", "decision", "words"),
    [
        ([gain(2, 1), gain(0, 1, "always 0")], 0, "deploy", "Deploy"),
        ([gain(2, 1), gain(-2, 1, "always 0")], 0, "do not deploy", "always 0 does better"),
        ([gain(2, 1), gain(-2, 1, "always 0", ["far"])], 0, "deploy", "Deploy"),
        ([gain(-2, 1)], 0, "do not deploy", "Keep the present"),
        ([gain(2, 1, doubts=["far"])], 0, "log more", "new episodes"),
        ([gain(1, 2)], 0, "log more", "about 8,000 transitions"),  # (2 * 2.8 / 1.96) ** 2 is 8.2.
        ([gain(1, 2)], 0.5, "log more", "more agents"),
        ([gain(-1, 2)], 0.5, "log more", "fit again"),
    ],
)
def test_the_decision(gains, noise, decision, words):
    found = advise(gains, 1000, noise)
    assert found.decision == decision
    assert words in found.text


def test_the_verdict_compares_with_the_best_constant_and_not_the_least_certain():
    gains = [gain(2, 1), gain(3, 4, "always 0"), gain(1, 0.5, "always 1")]
    assert verdict(gains, 2).endswith("over always 1, but is not clearly better than always 0.")
    gains.append(gain(0.2, 0.1, "always 2", ["far"]))
    assert verdict(gains, 3).endswith("always 2, cannot be trusted.")
