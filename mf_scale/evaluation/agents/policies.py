"""What a model, a constant or a user's function would give each agent of a log."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mf_scale.control.particles import Particles
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.sample import pilot_rows
from mf_scale.coverage.behaviour import FOLDS
from mf_scale.coverage.tally import Tally
from mf_scale.data.actions import ActionSet
from mf_scale.data.agents import read_states
from mf_scale.errors import DataWarning, InputError
from mf_scale.evaluation.agents.functions import chances_by
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import (
    CROSS_FITTED,
    Choices,
    ConstantPolicy,
    FunctionPolicy,
    GetLabels,
    Logged,
    Policy,
)
from mf_scale.model.inputs import as_batches
from mf_scale.parallel.ranks import alone
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_MOST_STARTS, _MOST_LACKING, _NO_CHANCE = 64, 0.001, 1e-9
_OTHER_REWARDS = (
    "The learned policy was fitted on these agents and actions with other rewards, so this log may "
    "flatter it; give the rewards as they were, or data that it has not seen."
)


class Plan(NamedTuple):
    """A policy on a log.

    Attributes:
        chances: (n, A), or None for the logging policy.
        whole: if refits gave the `chances`, those of the model itself.
        among: gives the chances again, in populations whose agents count by the given weights.
        on_others: gives a model's own estimate of what its effect on others adds to its value.
        note: added to the name of the method.
    """

    name: str
    chances: np.ndarray | None
    whole: np.ndarray | None = None
    among: Callable[[np.ndarray], np.ndarray] | None = None
    on_others: Callable[[], float] | None = None
    note: str = ""
    doubts: tuple[str, ...] = ()


class AgentsPolicy(Policy):
    """A fitted `MeanFieldControl`, with what it learned and its summary."""

    name = "the learned policy"

    def __init__(self, model: Any, fitted: AgentPolicy, summary: dict[str, Any]) -> None:
        self.model, self.fitted, self.summary = model, fitted, summary
        self.gamma, self.outliers = fitted.gamma, model.outliers

    def choices(self, data: EvaluationData) -> Choices:
        raise InputError(
            "this policy gives each agent its own action; give it mf.AgentTransitions or a simulator."
        )

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        return self.model


class ModelOnLog:
    """If the model has seen the log, each fold is decided by a refit on the other folds."""

    def __init__(self, policy: AgentsPolicy, log: AgentLog) -> None:
        self._policy, self._log, self.fitted, data = policy, log, policy.fitted, log.data
        if (ActionSet(log.labels).places(labels := policy.fitted.labels) < 0).all():
            raise InputError(
                f"the model's actions are {labels.tolist()}, but the log's are "
                f"{log.labels.tolist()}; give a log with the same labels."
            )
        self.states = as_batches(data.states, policy.fitted, None, "auto")[0]
        # A file of format 1 knows only the size of its log.
        self._is_seen = len(data.actions) == policy.summary["data"]["agent_rows"]
        self._doubts: tuple[str, ...] = ()
        if known := policy.fitted.tally:
            self._is_seen = known.shares_rows(tally := Tally.of(data, self.states, labels))
            if not self._is_seen and known.has_same_agents(tally):
                self._doubts = (_OTHER_REWARDS,)

    def plan(self, **limit: float) -> Plan:
        """`limit` may replace the model's budget."""
        policy, log = self._policy, self._log
        whole, doubts = self._chances(policy.model, None, None, limit), self._doubts
        if (lacking := log.masses @ whole[:, -1]) > _MOST_LACKING:
            doubts += (
                f"For {lacking:.1%} of the agents, the learned policy takes an action that this log "
                "lacks; give a log that has all of its actions.",
            )
        if not log.data.has_agent_rewards:
            return Plan(policy.name, None, on_others=self._on_others)

        def chances(weights: np.ndarray | None = None) -> np.ndarray:
            models = enumerate(self._refits) if self._is_seen else [(None, policy.model)]
            return self._known(sum(self._chances(k, fold, weights, limit) for fold, k in models))

        plan = Plan(policy.name, self._known(whole), None, chances, self._on_others, doubts=doubts)
        if limit:  # The model's estimate is for its own budget.
            plan = plan._replace(on_others=None)
        if self._is_seen:
            return plan._replace(chances=chances(), whole=plan.chances, note=CROSS_FITTED)
        return plan._replace(note=", on held-out data")

    @cached_property
    def _refits(self) -> list[Any]:
        model, log = self._policy.model, self._log
        settings = model.settings_ | {"device": model.device, "progress": False, "outliers": "keep"}
        parts = (log.data.take(log.numbers[log.folds != fold]) for fold in range(FOLDS))
        try:
            with warnings.catch_warnings(action="ignore", category=DataWarning), alone():
                return [type(model)(**settings).fit(each) for each in parts]
        except InputError as error:
            raise InputError(
                "the model has seen this log, so it must be refitted on two thirds of it, and that "
                f"failed: {error} Or evaluate it on data that it has not seen."
            ) from None

    def _chances(
        self, model: Any, fold: int | None, weights: np.ndarray | None, limit: dict[str, float]
    ) -> np.ndarray:
        """(n, A + 1), which is zero outside the fold. The last is for actions that the log lacks."""
        log, count = self._log, len(self._log.labels) + 1
        places = np.eye(count)[ActionSet(log.labels).places(model.actions_)]
        result = np.zeros((len(log), count))
        for block, rows, own in log.populations(
            None if fold is None else log.folds == fold, weights
        ):
            result[rows] = model.predict_proba(block, **limit)[own] @ places
        return result * (result > _NO_CHANCE)

    def _known(self, chances: Any) -> np.ndarray:
        """The commonest logged action stands in for those that the log lacks."""
        commonest = np.eye(len(self._log.labels))[self._log.taken.sum(0).argmax()]
        return chances[:, :-1] + chances[:, -1:] * commonest

    def _on_others(self) -> float:
        """The model holds no agents, so the log supplies them."""
        fitted, log = self.fitted, self._log
        steps = np.unique(log.rows.steps[log.starts > 0])
        starts = self.states[np.sort(steps[pick_rows(len(steps), _MOST_STARTS, log.seed)])]
        rows = pilot_rows(self.states, np.arange(len(self.states)), log.seed)
        particles = Particles.of(read_states(self.states, rows)[1], fitted.features)
        return float(fitted.effect_on_others(fitted.means(starts, CPU), particles).mean())


def plan_of(policy: Policy, log: AgentLog) -> Plan:
    if isinstance(policy, Logged):
        return Plan(policy.name, None)
    if isinstance(policy, AgentsPolicy):
        return ModelOnLog(policy, log).plan()
    if isinstance(policy, ConstantPolicy):
        place = policy.place_in(ActionSet(log.labels))
        return Plan(policy.name, np.eye(len(log.labels))[np.full(len(log), place)])
    if isinstance(policy, FunctionPolicy):
        chances = partial(_by_function, policy.function, log)
        return Plan(policy.name, chances(), among=chances)
    raise InputError(
        f"{policy.name} takes one action for the whole population; give it mf.Transitions, or give a "
        "MeanFieldControl, mf.Constant(label), mf.LOGGED or a function of the agents."
    )


def _by_function(function: Any, log: AgentLog, weights: np.ndarray | None = None) -> np.ndarray:
    chances = np.empty(log.taken.shape)
    for block, rows, places in log.populations():
        own = None
        if weights is not None:
            own = np.ones(len(block.values))
            own[places] = weights[rows]
        chances[rows] = chances_by(function, block, log.labels, own)[places]
    return chances
