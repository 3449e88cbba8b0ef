"""`assess`: a model beside the logging policy, every constant action and a simple rule, with a verdict."""

from dataclasses import dataclass
from functools import cached_property
from textwrap import indent
from typing import Any

import numpy as np
import torch

from mf_scale.config import Config
from mf_scale.data.labels import Constant
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.estimators.rule import Rule
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.offline import Methods
from mf_scale.evaluation.policies import LOGGED, Choices, Table, as_policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.report.advice import DEPLOY, LOG_MORE, advise, against_the_log, decide, verdict
from mf_scale.report.distilling import distil
from mf_scale.report.experiment import Experiment
from mf_scale.report.sample import ReportSample
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.sampling import pick_rows
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.files import PathLike

_MOST_LOGGED, _BEST_RATED = 12, 2


@dataclass(frozen=True, eq=False)
class Assessment:
    """It prints as a table, and `save` writes it as a web page.

    Attributes:
        learned: the model's value.
        comparisons: the model less the logging policy, and then less each constant action. Of more
            than 12 actions, those are the 12 most logged and the two that the model rates highest.
        rule: the best simple rule. It is None for an embedded batch, as are the next two.
        rule_gain: the rule less the logging policy. Its `policy` is the rule's own value.
        gain_over_rule: the model less the rule.
        policy, choices, data, fitted, noise_share, sample: internal, for the advice and the page.
    """

    learned: Evaluation
    comparisons: list[Evaluation]
    policy: LearnedPolicy
    choices: Choices
    data: EvaluationData
    fitted: Methods
    noise_share: float = 0.0
    rule: Rule | None = None
    rule_gain: Evaluation | None = None
    gain_over_rule: Evaluation | None = None

    @property
    def decision(self) -> str:
        """One of "deploy", "do not deploy" and "log more"."""
        return decide(self.comparisons)

    @property
    def advice(self) -> str:
        """The decision in words, with what to log next."""
        said = advise(self.comparisons, self.experiment, self.noise_share)
        if self.decision == DEPLOY and self.choices.controller:
            return f"{said} Run it as a controller, since the gain counts on its memory."
        return said

    @property
    def verdict(self) -> str:
        """The reasons for the decision."""
        return verdict(self.comparisons, len(self.data.labels))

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
        rest = f" The learned policy's gain over it is {over.figures()}." * over.trusted
        return f"This rule {against_the_log(gain)}.{rest}"

    @cached_property
    def experiment(self) -> Experiment | None:
        """With "log more": the `episodes`, their `steps`, the `exploration` and its `cost` in reward."""
        if self.decision != LOG_MORE:
            return None
        gain, data = self.comparisons[0], self.data

        def loss_at_random() -> float:
            allowed = np.ones((1, len(data.labels))) if data.allowed is None else data.allowed
            picked = np.arange(len(data.summaries.sizes)) % len(allowed)
            table = Table(picked, allowed / allowed.sum(axis=1, keepdims=True).clip(min=1))
            return self.values[1].value - self.fitted.estimates([("", Choices([table]))])[0].value

        return Experiment.of(gain, data, self.fitted.balancing.shares[0], loss_at_random)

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

    @cached_property
    def sample(self) -> ReportSample:
        return ReportSample.of(self.policy, self.data)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "decision": self.decision,
            "advice": self.advice,
            "verdict": self.verdict,
            "experiment": self.experiment and self.experiment._asdict(),
            "gamma": self.data.gamma,
            **({"steps": self.data.horizon} if self.data.horizon else {}),
            **self.learned.to_dict(),
            "comparisons": [each.to_dict() for each in self.comparisons],
            "rule": {
                "text": self.rule and str(self.rule),
                "verdict": self.rule_verdict,
                "gain": self.rule_gain and self.rule_gain.to_dict(),
                "gain_over_rule": self.gain_over_rule and self.gain_over_rule.to_dict(),
            },
        }

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from mf_scale.report.page import write_page

        write_page(self, path)

    def __str__(self) -> str:
        rows = [("", "Value (95% interval)", "The learned policy's gain")] + [
            (each.name + " *" * bool(each.doubts), each.figures(), gain.figures() if gain else "")
            for each, gain in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = ["", "* Cannot be trusted.", *self.doubts] if self.doubts else []
        rule = ["The simple rule:", indent(str(self.rule), "  ")] if self.rule else []
        notes += ["", *rule, self.rule_verdict]
        lead = filter(None, [self.advice, self.verdict, self.outlook])
        method = f"By {self.methods}."
        return "\n".join([*lead, "", *table, *notes, "", self.learned.horizon, method])

    __repr__ = __str__


@explaining_exhaustion()
def assess(
    model: MFFQI,
    data: Transitions | Embedded,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    outliers: str | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    memory: float | str = "auto",
    progress: bool = False,
) -> Assessment:
    """Evaluate a model on a log, against the logging policy, each constant action and a simple rule.

    The arguments are those of `evaluate`. `mf.plots` draws the result.
    """
    if not isinstance(model, MFFQI) or not isinstance(data, Transitions | Embedded):
        raise InputError(
            f"assess got a {type(model).__name__} and a {type(data).__name__}; give a fitted MFFQI, "
            "and mf.Transitions or an embedded batch."
        )
    policy = model.__policy__()
    options: dict[str, Any] = {
        "seed": seed,
        "device": device,
        "memory": memory,
        "progress": progress,
    }
    options["gamma"] = policy.gamma if gamma is None else gamma
    options["horizon"] = policy.horizon if horizon is None else horizon
    options["outliers"] = policy.outliers if outliers is None else outliers
    log = EvaluationData.of(data, Config.parse(options), policy.encoding, policy.levers)
    rivals = list(map(as_policy, [LOGGED, *map(Constant, _constants(policy, log).tolist())]))
    stages = Progress(log.config.progress)
    with stages.stage("decide"):
        choices = policy.choices(log)
    with stages.stage("simplify"):
        rule = distil(policy, choices, log) if isinstance(log.source, Store) else None
    with stages.stage("evaluate"):
        methods = Methods(log, choices.tuned)
        named = [(each.name, each.choices(log)) for each in [*rivals, *filter(None, [rule])]]
        learned, logged, *others = methods.estimates([(policy.name, choices), *named])
    simple = others.pop() if rule else None
    return Assessment(
        learned=learned.evaluation(log.seed),
        comparisons=[learned.against(other, log.seed) for other in (logged, *others)],
        policy=policy,
        choices=choices,
        data=log,
        fitted=methods,
        noise_share=learned.less(logged).noise_share,
        rule=rule.rule if rule else None,
        rule_gain=simple.against(logged, log.seed) if simple else None,
        gain_over_rule=learned.against(simple, log.seed) if simple else None,
    )


def _constants(policy: LearnedPolicy, log: EvaluationData) -> np.ndarray:
    """The labels of the actions to compare with."""
    function, numbers = policy.greedy.function, log.steps.state[pick_rows(len(log.steps), 512, 0)]
    q = function.at(function.spec.read(log.summaries, numbers, log.budget)).numpy(force=True)
    best = policy.greedy.labels[np.argsort(-q.mean(0))[:_BEST_RATED]]
    _, rated = log.same_actions(best).nonzero()
    counts, regions = np.bincount(log.action), log.actions.in_region
    common = np.argsort(-counts @ regions, kind="stable")[:_MOST_LOGGED]
    common = (counts[:, None] * regions).argmax(axis=0)[common]  # Each region's most logged action.
    return log.labels[np.union1d(common, rated)]
