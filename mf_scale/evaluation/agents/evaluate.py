"""From the arguments of `mf.evaluate` to an estimate on a per-agent log."""

from typing import Any

import numpy as np
import torch

from mf_scale.control.features import AgentFeatures
from mf_scale.control.leaving import checked_leaving, reward_after_leaving
from mf_scale.data.agents import AgentTransitions, screen_agents
from mf_scale.data.outliers import keeps_outliers
from mf_scale.errors import InputError
from mf_scale.evaluation.agents.estimate import Evaluator
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.agents.policies import AgentsPolicy, plan_of
from mf_scale.evaluation.policies import Logged, Policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_ROWS = 2**18


def evaluate_agents(policies: list[Policy], log: AgentLog) -> Evaluation:
    """The first policy's value, less any second's."""
    plans = [plan_of(each, log) for each in dict.fromkeys(policies)]
    evaluator = Evaluator(log, plans)
    found = [*map(evaluator.estimate, plans)]
    return evaluator.gain(found[0], found[-1]) if policies[1:] else evaluator.evaluation(found[0])


def log_for(
    policies: list[Policy],
    data: AgentTransitions,
    gamma: float,
    outliers: str | None,
    leaving: Any,
    seed: int,
) -> AgentLog:
    """By default, a model brings its own view of outliers and of leaving."""
    models = [each for each in policies if isinstance(each, AgentsPolicy)]
    if not data.has_agent_rewards and not all(
        isinstance(k, AgentsPolicy | Logged) for k in policies
    ):
        raise InputError(
            "only the steps of this log have rewards, so it can evaluate only a MeanFieldControl and "
            "mf.LOGGED; give each agent's reward, or use a simulator."
        )
    if not keeps_outliers((models or policies)[0].outliers if outliers is None else outliers):
        screen_agents(data)
    if leaving is None and models:
        return AgentLog(data, gamma, models[0].fitted.leaving, seed)
    leaving = checked_leaving("auto" if leaving is None else leaving)
    return AgentLog(data, gamma, _after_leaving(leaving, data, seed) if gamma else None, seed)


def _after_leaving(leaving: float | str, data: AgentTransitions, seed: int) -> float | None:
    """As a fit would have it."""
    rows = data.read(pick_rows(len(data.actions), _ROWS, seed))
    if leaving == "auto" and rows.stays.all():
        return None
    features = AgentFeatures.of(rows, 0.0, torch.ones(rows.states.shape[1], device=CPU).double())
    return reward_after_leaving(leaving, rows, features, float(np.mean(rows.rewards)))
