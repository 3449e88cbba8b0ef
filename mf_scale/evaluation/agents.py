"""Evaluating a policy that gives each agent its own action."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.control.particles import Particles
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.sample import pilot_rows, sampled_steps
from mf_scale.data.agents import AgentTransitions, read_states
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices, GetLabels, Logged, Policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.evaluation.returns import horizon_of
from mf_scale.model.inputs import as_batches
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_MOST_STARTS = 256
_METHOD = "the fitted model's own estimate"
_DOUBT = (
    "It is the estimate of the model that the policy was planned in, so it is probably too high. "
    "Confirm it in a trial or a simulator."
)


class AgentsPolicy(Policy):
    name = "the learned policy"

    def __init__(self, model: Any, fitted: AgentPolicy, warnings: list[str], seed: int) -> None:
        self._model, self.fitted, self.warnings, self.seed = model, fitted, warnings, seed
        self.gamma = fitted.gamma

    def choices(self, data: EvaluationData) -> Choices:
        raise InputError(
            "this policy gives each agent its own action; give it mf.AgentTransitions or a simulator."
        )

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        return self._model


def estimate_in_model(
    policies: list[Policy], data: AgentTransitions, gamma: float, horizon: int | None, seed: int
) -> Evaluation:
    """From the first states of the log's episodes."""
    policy, *rest = policies
    is_possible = (
        not horizon and gamma == policy.gamma and all(isinstance(each, Logged) for each in rest)
    )
    if not isinstance(policy, AgentsPolicy) or not is_possible:
        raise InputError(
            "AgentTransitions can evaluate only a MeanFieldControl, with its own gamma and at most "
            "baseline=mf.LOGGED; use a simulator for anything else."
        )
    rows = np.arange(len(data))
    if (
        data.episodes is not None
        and len(firsts := np.unique(data.episodes, return_index=True)[1]) > 1
    ):
        rows = firsts
    fitted, rows = policy.fitted, np.sort(rows[pick_rows(len(rows), _MOST_STARTS, seed)])
    starts = fitted.means(as_batches(data.states[rows], fitted, None, "auto")[0], CPU)
    # The model holds no agents, so the log supplies them, with its columns in the model's order.
    steps = sampled_steps(data, policy.seed)
    agents = as_batches(data.states, fitted, None, "auto")[0]
    states = read_states(agents, pilot_rows(agents, steps, policy.seed))[1]
    own, logged = fitted.values(starts, Particles.of(states, fitted.features))

    def result(name: str, values: np.ndarray) -> Evaluation:
        value = float(values.mean())
        reach = float(fitted.error + 2 * values.std() / len(values) ** 0.5)
        doubts, said = [_DOUBT, *policy.warnings], horizon_of(gamma, None)
        return Evaluation(name, value, value - reach, value + reach, _METHOD, doubts, horizon=said)

    first, second = result(policy.name, own), result("the usual logging rule", logged)
    gain = replace(
        result(f"{first.name} less {second.name}", own - logged), policy=first, baseline=second
    )
    return gain if rest else first
