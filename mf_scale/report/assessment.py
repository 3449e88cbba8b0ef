"""`assess`: a model beside the logging policy, every constant action and a simple rule, with a verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.labels import Constant
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.agents.evaluate import log_for
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.evaluate import discounting, require_no_leaving
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.offline import Methods, prepared
from mf_scale.evaluation.policies import ConstantPolicy, Logged, as_policy
from mf_scale.evaluation.trial import Trial
from mf_scale.report.agents.assessment import assess_agents
from mf_scale.report.distilling import distil
from mf_scale.report.findings import Findings
from mf_scale.runtime.options import checked_seed, positive_number
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.sampling import pick_rows
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.files import PathLike

_MOST_LOGGED, _BEST_RATED = 12, 2


class Assessment(Findings):
    """It prints as a table, and `save` writes it as a web page.

    Attributes:
        learned: the model's value.
        comparisons: the model less the logging policy, and then less each constant action. Of more
            than 12 actions, those are the 12 most logged and the two that the model rates highest.
        trial: the model less the logging policy in the trial, if one was given.
        rule: the best simple rule. It is None for an embedded batch, as are the next two.
        rule_gain: the rule less the logging policy. Its `policy` is the rule's own value.
        gain_over_rule: the model less the rule.
    """

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from mf_scale.report.page import write_page  # matplotlib is slow to load.

        write_page(self, path)


@explaining_exhaustion()
def assess(
    model: Any,
    data: Transitions | Embedded | AgentTransitions,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    outliers: str | None = None,
    leaving: float | str | None = None,
    handicap: float = 0.0,
    trial: Sequence[Transitions | Embedded] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    memory: float | str = "auto",
    progress: bool = False,
) -> Any:
    """Evaluate a model on a log, against the logging policy, each constant action and a simple rule.

    The arguments are those of `evaluate`. `mf.plots` draws the result. On `AgentTransitions`, the
    model may be a `MeanFieldControl`, a constant or a function.

    After an experiment with random actions, give its `handicap`. It is added to the logging policy's
    value, so that the comparison is with that policy as it was.

    After a `trial`, give its two logs: the episodes that the model ran, and then those that the
    present policy ran. Their returns then give the gain over that policy.

    Returns:
        The decision, its reasons, and the estimates behind it: an `Assessment`, or on
        `AgentTransitions` an `AgentAssessment`.

    Example:
        >>> log = mf.collect(mf.envs.make("herding", agents=200), n=160, length=10)  # At random.
        >>> report = mf.assess(mf.MFFQI(gamma=0.5).fit(log), log)
        >>> report.decision
        'deploy'
    """
    require_no_leaving(leaving, data)
    handicap = positive_number("handicap", handicap) if handicap else 0.0
    if isinstance(data, AgentTransitions):
        if handicap or trial is not None:
            raise InputError("a verdict on agents takes no handicap and no trial; leave them out.")
        given, seed = as_policy(model, "model"), checked_seed(seed)
        gamma = discounting([given], data, gamma, horizon)[0]
        return assess_agents(given, log_for([given], data, gamma, outliers, leaving, seed))
    if not isinstance(model, MFFQI) or not isinstance(data, Transitions | Embedded):
        raise InputError(
            f"assess got a {type(model).__name__} and a {type(data).__name__}; give a fitted MFFQI, "
            "and mf.Transitions or an embedded batch. A MeanFieldControl takes mf.AgentTransitions."
        )
    policy = model.__policy__()
    log = prepared(
        [policy],
        data,
        gamma=policy.gamma if gamma is None else gamma,
        horizon=policy.horizon if horizon is None else horizon,
        outliers=outliers,
        seed=seed,
        device=device,
        memory=memory,
        progress=progress,
    )
    tried = None if trial is None else Trial.of(policy, trial, log)
    rivals = [Logged(), *(ConstantPolicy(Constant(k)) for k in _constants(policy, log).tolist())]
    stages = Progress(log.config.progress)
    with stages.stage("decide"):
        choices = policy.choices(log)
    with stages.stage("evaluate"):
        methods, rule = Methods(log, choices.tuned), None
        if isinstance(log.source, Store):
            rule = distil(policy, choices, log, methods.model)
        named = [(each.name, each.choices(log)) for each in [*rivals, *filter(None, [rule])]]
        learned, logged, *others = methods.estimates([(policy.name, choices), *named])
    logged = logged._replace(
        value=logged.value + handicap, bounds=(logged.bounds[0], logged.bounds[1] + handicap)
    )
    if tried:
        refuted = tried.doubts_about(learned.against(logged, log.seed))
        learned, *others = (k._replace(doubts=k.doubts + refuted) for k in (learned, *others))
    simple = others.pop() if rule else None
    return Assessment(
        learned=learned.evaluation(log.seed),
        comparisons=[learned.against(other, log.seed) for other in (logged, *others)],
        policy=policy,
        choices=choices,
        data=log,
        fitted=methods,
        gain=learned.less(logged),
        handicap=handicap,
        tried=tried,
        rule=rule.rule if rule else None,
        rule_gain=simple.against(logged, log.seed) if simple else None,
        gain_over_rule=learned.against(simple, log.seed) if simple else None,
    )


def _constants(policy: LearnedPolicy, log: EvaluationData) -> np.ndarray:
    """The labels of the actions to compare with."""
    q = policy.q_values(log, log.steps.state[pick_rows(len(log.steps), 512, 0)])
    best = policy.greedy.labels[np.argsort(-q.mean(0))[:_BEST_RATED]]
    _, rated = log.same_actions(best).nonzero()
    counts, regions = np.bincount(log.action), log.actions.in_region
    common = np.argsort(-counts @ regions, kind="stable")[:_MOST_LOGGED]
    common = (counts[:, None] * regions).argmax(axis=0)[common]  # Each region's most logged action.
    return log.labels[np.union1d(common, rated)]
