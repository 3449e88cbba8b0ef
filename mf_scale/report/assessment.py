"""`assess`: a model beside the logging policy and every constant action, with a verdict."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mf_scale.config import Config
from mf_scale.data.labels import Constant
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.offline import estimate_offline
from mf_scale.evaluation.policies import LOGGED, as_policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.report.advice import Advice, advise, verdict
from mf_scale.report.sample import ReportSample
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
        policy, data, noise_share, sample: what the advice and the page come from. They are internal.
    """

    learned: Evaluation
    comparisons: list[Evaluation]
    policy: LearnedPolicy
    data: EvaluationData
    noise_share: float = 0.0

    @property
    def decision(self) -> str:
        """One of "deploy", "do not deploy" and "log more"."""
        return self._advice.decision

    @property
    def advice(self) -> str:
        """The decision in words, with what to log next."""
        return self._advice.text

    @property
    def verdict(self) -> str:
        """The reasons for the decision."""
        return verdict(self.comparisons, len(self.data.labels))

    @property
    def _advice(self) -> Advice:
        return advise(self.comparisons, len(self.data.steps), self.noise_share)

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
        others = {each.method for each in self.values if not own.startswith(each.method)}
        return "; some rivals by ".join([own, *others])

    @property
    def values(self) -> list[Evaluation]:
        """The model's, the logging policy's and the constant actions'."""
        return [self.learned, *(each.baseline for each in self.comparisons if each.baseline)]

    @cached_property
    def sample(self) -> ReportSample:
        return ReportSample.of(self.policy, self.data)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "decision": self.decision,
            "advice": self.advice,
            "verdict": self.verdict,
            "gamma": self.data.gamma,
            **({"steps": self.data.horizon} if self.data.horizon else {}),
            **self.learned.to_dict(),
            "comparisons": [each.to_dict() for each in self.comparisons],
        }

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from mf_scale.report.page import write_page

        write_page(self, path)

    def __str__(self) -> str:
        gains = ["", *(each.figures() for each in self.comparisons)]
        rows = [("", "Value (95% interval)", "The learned policy's gain")] + [
            (each.name + " *" * bool(each.doubts), each.figures(), gain)
            for each, gain in zip(self.values, gains, strict=True)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        doubts = dict.fromkeys(doubt for each in self.values for doubt in each.doubts)
        notes = ["", "* Cannot be trusted.", *doubts] if doubts else []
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
    """Evaluate a model on a log, against the logging policy and each constant action.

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
    rivals = map(as_policy, [LOGGED, *map(Constant, _constants(policy, log).tolist())])
    learned, *others = estimate_offline([policy, *rivals], log)
    comparisons = [learned.against(other, log.seed) for other in others]
    noise_share = learned.less(others[0]).noise_share
    return Assessment(learned.evaluation(log.seed), comparisons, policy, log, noise_share)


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
