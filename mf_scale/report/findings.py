"""What an assessment found, as figures and in words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent
from typing import Any

import numpy as np

from mf_scale.estimators.rule import Rule
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.offline import Methods
from mf_scale.evaluation.policies import Choices, Table
from mf_scale.evaluation.results import Estimate, Evaluation
from mf_scale.evaluation.trial import Trial
from mf_scale.report.advice import (
    DEPLOY,
    LOG_MORE,
    advise,
    advise_logging,
    against_the_log,
    capitalised,
    decide,
    verdict,
)
from mf_scale.report.experiment import Experiment, needs_trial, scatter_of_returns
from mf_scale.report.sample import ReportSample

_WORTH_A_CHANGE = 0.1  # Of what steering gains over random actions.
_LEAST_OF_SCATTER = 0.05  # A smaller gain would take a trial of over 10,000 episodes to show.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(ABC):
    """A policy beside simpler ones, whether it acts on whole populations or on each agent."""

    learned: Evaluation
    comparisons: list[Evaluation]
    rule: Rule | str | None = None
    rule_gain: Evaluation | None = None
    gain_over_rule: Evaluation | None = None

    @property
    @abstractmethod
    def decision(self) -> str: ...

    @property
    @abstractmethod
    def advice(self) -> str: ...

    @property
    @abstractmethod
    def verdict(self) -> str: ...

    @property
    def outlook(self) -> str:
        return ""

    @property
    def gain_heading(self) -> str:
        return f"{capitalised(self.learned.name)}'s gain"

    @property
    def rule_verdict(self) -> str:
        """Whether the rule alone is worth deploying, in words."""
        if (gain := self.rule_gain) is None or (over := self.gain_over_rule) is None:
            return (
                "There is no simple rule, as an embedded batch does not keep the data's own units; "
                "give the log itself to get one."
            )
        if gain.doubts:
            return " ".join(["The log cannot tell what this rule is worth.", *gain.doubts])
        rest = f" {self.gain_heading} over it is {over.figures()}." if over.trusted else ""
        return f"This rule {against_the_log(gain)}.{rest}"

    @property
    def methods(self) -> str:
        """The learned policy's, and any other that a rival needed."""
        own = self.learned.method
        others = {each.method for each, _ in self.rows if not own.startswith(each.method)}
        return "; some rivals by ".join([own, *sorted(others)])

    @property
    def values(self) -> list[Evaluation]:
        """The model's, the logging policy's and the constant actions'."""
        return [self.learned, *(each.baseline for each in self.comparisons if each.baseline)]

    @property
    def rows(self) -> list[tuple[Evaluation, Evaluation | None]]:
        """The `values` and then the rule's, each with the model's gain over it."""
        gains = filter(None, [*self.comparisons, self.gain_over_rule])
        return [(self.learned, None), *((each.baseline, each) for each in gains if each.baseline)]

    @property
    def doubts(self) -> list[str]:
        return [*dict.fromkeys(doubt for each, _ in self.rows for doubt in each.doubts)]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "decision": self.decision,
            "advice": self.advice,
            "verdict": self.verdict,
            **self.learned.to_dict(),
            "comparisons": [each.to_dict() for each in self.comparisons],
            "rule": {
                "text": self.rule and str(self.rule),
                "verdict": self.rule_verdict,
                "gain": self.rule_gain and self.rule_gain.to_dict(),
                "gain_over_rule": self.gain_over_rule and self.gain_over_rule.to_dict(),
            },
        }

    def __str__(self) -> str:
        rows = [("", "Value (95% interval)", self.gain_heading)]
        for each, gain in self.rows:
            name = each.name if each.trusted else f"{each.name} *"
            rows.append((name, each.figures(), gain.figures() if gain else ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = ["", "* Cannot be trusted.", *self.doubts] if self.doubts else []
        rule = ["The simple rule:", indent(str(self.rule), "  ")] if self.rule else []
        notes += ["", *rule, self.rule_verdict]
        lead = filter(None, [self.advice, self.verdict, self.outlook])
        method = f"By {self.methods}."
        return "\n".join([*lead, "", *table, *notes, "", self.learned.horizon, method])

    __repr__ = __str__


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Findings(Comparison):
    """All that `mf.assess` finds for an `MFFQI`. `Assessment` lists what is public."""

    policy: LearnedPolicy
    choices: Choices
    data: EvaluationData
    fitted: Methods
    gain: Estimate
    handicap: float = 0.0
    tried: Trial | None = None
    rule: Rule | None = None

    @property
    def trial(self) -> Evaluation | None:
        """The gain over the logging policy in the trial, if one was given."""
        return self.tried.gain if self.tried else None

    @property
    def decision(self) -> str:
        """One of "deploy", "do not deploy" and "log more"."""
        return decide(self._decisive, self._least_gain if self.tried else 0.0)

    @property
    def advice(self) -> str:
        """The decision in words, with what to log next."""
        if self.experiment:
            return advise_logging(self._decisive[0], self.experiment)
        said = advise(self._decisive)
        if self.decision == DEPLOY and self.choices.controller:
            return f"{said} Run it as a controller, since the gain counts on its memory."
        return said

    @property
    def verdict(self) -> str:
        """The reasons for the decision."""
        said = verdict(self._decisive, len(self.data.labels))
        if self.tried:
            said += (
                f" The comparison with the logging policy is from the trial's {self.tried.episodes:,} "
                "episodes. All other figures are from the earlier log alone."
            )
        added = f" The logging policy's value includes a handicap of {self.handicap:g}."
        return said + added if self.handicap else said

    @cached_property
    def experiment(self) -> Experiment | None:
        """With "log more": the `episodes`, their `steps`, the `exploration` and its `cost` in reward."""
        if self.decision != LOG_MORE:
            return None
        gain, data = self._decisive[0], self.data
        loss = self.values[1].value - self._value_at_random
        if self.tried or needs_trial(gain, self.gain):
            done = self.tried.episodes if self.tried and gain.trusted else 0
            return Experiment.trial(gain, data, self._scatter, self._least_gain, loss, done)
        chances = self.fitted.balancing.shares[0]
        return Experiment.of(gain, data, chances, loss - self.handicap, self.handicap)

    @property
    def _decisive(self) -> list[Evaluation]:
        return [self.trial or self.comparisons[0], *self.comparisons[1:]]

    @cached_property
    def _least_gain(self) -> float:
        best = max(each.value for each in self.values[:2])
        return max(
            _WORTH_A_CHANGE * (best - self._value_at_random), _LEAST_OF_SCATTER * self._scatter
        )

    @cached_property
    def _scatter(self) -> float:
        return self.tried.scatter if self.tried else scatter_of_returns(self.policy, self.data)

    @cached_property
    def _value_at_random(self) -> float:
        data = self.data
        allowed = np.ones((1, len(data.labels))) if data.allowed is None else data.allowed
        picked = np.arange(len(data.summaries.sizes)) % len(allowed)
        table = Table(picked, allowed / allowed.sum(axis=1, keepdims=True).clip(min=1))
        return self.fitted.estimates([("", Choices([table]))])[0].value

    @property
    def outlook(self) -> str:
        """What the fit expects the policy to lose, or "" if it made no estimate or is in doubt."""
        forecast = self.policy.summary.get("policy", {})
        if forecast.get("expected_loss") is None or self.learned.doubts:
            return ""
        return (
            f"By its fitted dynamics, the policy loses {forecast['expected_loss']:.0%} of what the "
            f"best policy gains over random actions. What would help most is {forecast['would_help_most']}."
        )

    @cached_property
    def sample(self) -> ReportSample:
        return ReportSample.of(self.policy, self.data)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return super().to_dict() | {
            "experiment": self.experiment and self.experiment._asdict(),
            "trial": self.trial and self.trial.to_dict(),
            "gamma": self.data.gamma,
            **({"steps": self.data.horizon} if self.data.horizon else {}),
        }
