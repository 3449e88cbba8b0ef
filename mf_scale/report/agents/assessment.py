"""A per-agent policy beside the logging policy, untargeted ones and a simple rule."""

from functools import partial
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.evaluation.agents.estimate import AgentEstimate, Evaluator
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.agents.policies import AgentsPolicy, ModelOnLog, Plan, plan_of
from mf_scale.evaluation.policies import Logged, Policy
from mf_scale.report.agents.findings import AgentFindings
from mf_scale.report.agents.priorities import simple_rule
from mf_scale.report.agents.spending import Spending
from mf_scale.storage.files import PathLike

_REACH = 5  # The curve ends at this many times the model's budget.
_POINTS, _POINTS_OVER_TIME = 10, 5


class AgentAssessment(AgentFindings):
    """It prints as a table, and `save` writes it as a web page.

    Attributes:
        learned: the policy's value.
        comparisons: the policy less the logging policy, and then less each untargeted one: an action
            for all, or for as many at random as the budget allows.
        rule: a simple priority rule that mimics the policy, in words.
        rule_gain: the rule less the present policy. That is the logging policy or, if that breaks the
            limits, doing nothing.
        gain_over_rule: the policy less the rule.
        curve: a DataFrame with a row for each `budget` per agent: what the model has `spent`, its `gain`
            over doing nothing from `low` to `high`, whether that is `trusted`, and what the best single
            action gains `at_random`. It is None without costs.
    """

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page."""
        from mf_scale.report.page import write_page  # matplotlib is slow to load.

        write_page(self, path)


def assess_agents(policy: Policy, log: AgentLog) -> AgentAssessment:
    if isinstance(policy, Logged) or not log.data.has_agent_rewards:
        raise InputError(
            "assess needs a policy other than mf.LOGGED, and a reward for each agent; otherwise, use "
            "evaluate with baseline=mf.LOGGED."
        )
    model = ModelOnLog(policy, log) if isinstance(policy, AgentsPolicy) else None
    plan = model.plan() if model else plan_of(policy, log)
    assert plan.chances is not None
    spending = Spending.unlimited(log, plan.chances)
    if model and (any(model.fitted.limits.costs) or any(model.fitted.limits.eligible)):
        spending = Spending.of(log, model.fitted, model.states)
    evaluator, rivals = Evaluator(log, [plan]), _untargeted(plan.chances, spending)
    words, rule = simple_rule(plan, spending)
    is_permitted = spending.permits(log.taken)
    as_logged = Plan(Logged.name + ("" if is_permitted else " (over the limit)"), None)
    learned, simple, *others = map(evaluator.estimate, [plan, rule, as_logged, *rivals])
    gains = [evaluator.gain(learned, each) for each in others]
    # To beat a log that spends more also decides, if doing nothing cannot be judged.
    present = (
        0 if is_permitted or (gains[1].doubts and gains[0].trusted and gains[0].low > 0) else 1
    )
    curve = None
    if model and any(model.fitted.limits.costs):
        curve = _curve(model, evaluator, spending, [*zip(rivals, others[1:], strict=True)])
    counts, shares = (
        np.bincount(log.rows.actions, minlength=len(log.labels)),
        log.masses @ plan.chances,
    )
    return AgentAssessment(
        learned=evaluator.evaluation(learned),
        comparisons=gains,
        rule=words,
        rule_gain=evaluator.gain(simple, others[present]),
        gain_over_rule=evaluator.gain(learned, simple),
        decisive=gains[present:],
        curve=curve,
        budget=spending.budget,
        actions=[*zip(log.labels.tolist(), counts.tolist(), shares.tolist(), strict=True)],
        warnings=policy.summary["warnings"] if isinstance(policy, AgentsPolicy) else [],
    )


def _untargeted(chances: np.ndarray, spending: Spending) -> list[Plan]:
    """Doing nothing comes first. Without a budget, the last is the policy's own mix of actions."""
    log, plans = spending.log, []
    for action in sorted(range(len(log.labels)), key=lambda each: each != spending.reference):
        label, allowed = log.labels[action].item(), spending.allowed[:, action]
        given = partial(spending.in_turn, [(allowed, action)])
        own, name = given(), f"{label!r} at random"
        if np.allclose(own[:, action], allowed):
            name = f"always {label!r}" if allowed.all() else f"{label!r} for all who are eligible"
        if own[:, action].any():
            plans.append(Plan(name, own, among=given))
    if np.isinf(spending.budget) and spending.allowed.all():
        plans.append(Plan("the same actions at random", log.step_means(chances)[log.step]))
    return plans


def _curve(
    model: ModelOnLog,
    evaluator: Evaluator,
    spending: Spending,
    rivals: list[tuple[Plan, AgentEstimate]],
) -> Any:
    import pandas as pd  # Slow to load.

    log, ((_, nothing), *rest) = spending.log, rivals
    least, extras = (
        spending.spent(spending.nothing),
        spending.costs - spending.costs[:, [spending.reference]],
    )
    dearest = log.masses @ (extras * spending.allowed).max(1)
    room, count = spending.budget - least, _POINTS_OVER_TIME if log.gamma else _POINTS
    grid = np.linspace(0, min(dearest, _REACH * room or np.inf), count + 1)
    if 0 < room < dearest:
        grid[1 + np.abs(grid[1:] - room).argmin()] = room
    has_free = ((extras <= 0) & spending.allowed).sum(1).max() > 1  # Those gain without a budget.
    rows = [] if has_free else [(least, least, 0.0, 0.0, 0.0, True)]
    for budget in (least + grid[len(rows) :]).tolist():
        plan = model.plan(budget=budget)
        assert plan.chances is not None
        gain = evaluator.evaluation(evaluator.estimate(plan).less(nothing))
        rows.append(
            (budget, spending.spent(plan.chances), gain.value, gain.low, gain.high, gain.trusted)
        )
    table = pd.DataFrame(rows, columns=["budget", "spent", "gain", "low", "high", "trusted"])
    # At random, an action's gain grows in step with what it costs, until all have it.
    lines = [np.zeros(len(table))]
    for plan, estimate in rest:
        assert plan.chances is not None
        if (cost := spending.spent(plan.chances) - least) > 0:
            most = (
                log.masses
                @ (extras * spending.allowed)[:, (plan.chances - spending.nothing).sum(0).argmax()]
            )
            lines.append((estimate.value - nothing.value) / cost * grid.clip(max=most))
    return table.assign(at_random=np.max(lines, axis=0))
