"""What the actions would cost the agents of a log, and how to spend a budget on them without a model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mf_scale.control.policy import AgentPolicy
from mf_scale.data.actions import ActionSet
from mf_scale.data.agents import read_states
from mf_scale.data.populations import Populations
from mf_scale.evaluation.agents.log import AgentLog

_LEEWAY = 0.05  # A rule that keeps the limits on average breaks them by chance.


@dataclass(frozen=True, eq=False)
class Spending:
    """A policy's limits on a log.

    Attributes:
        costs, allowed: (n, A).
        budgets: for each row, the most that its step may cost on average.
        reference: the action that stands for doing nothing.
    """

    log: AgentLog
    costs: np.ndarray
    allowed: np.ndarray
    budgets: np.ndarray
    reference: int

    @classmethod
    def unlimited(cls, log: AgentLog, chances: np.ndarray) -> "Spending":
        shape, commonest = chances.shape, int((log.masses @ chances).argmax())
        return cls(log, np.zeros(shape), np.ones(shape, bool), np.full(len(log), np.inf), commonest)

    @classmethod
    def of(cls, log: AgentLog, fitted: AgentPolicy, states: Populations) -> "Spending":
        """`states` are the log's, with the columns in the model's order."""
        limits, places = fitted.limits, ActionSet(fitted.labels).places(log.labels)
        cap = replace(limits, budget=None).cap(read_states(states, log.numbers)[1], log.masses)
        costs = np.broadcast_to(cap.costs.numpy().T[:, places], log.taken.shape)
        allowed = np.broadcast_to(places >= 0, costs.shape)
        if cap.barred is not None:
            allowed = allowed & ~cap.barred.numpy().T[:, places]
        budgets = np.full(len(states), np.inf if limits.budget is None else limits.budget)
        if limits.total is not None:
            budgets = limits.total / (states.mean_weights() * states.sizes)
        dearness = np.where(allowed.all(0), log.masses @ costs, np.inf)
        is_other = places != (fitted.effects.reference if fitted.effects else -1)
        reference = int(np.lexsort([-log.taken.sum(0), is_other, dearness])[0])
        return cls(log, costs, allowed, budgets[log.rows.steps], reference)

    @cached_property
    def budget(self) -> float:
        return float(np.inf if np.isinf(self.budgets).any() else self.log.masses @ self.budgets)

    @cached_property
    def nothing(self) -> np.ndarray:
        """(n, A) the chances of doing nothing."""
        return np.eye(self.costs.shape[1])[np.full(len(self.log), self.reference)]

    def spent(self, chances: np.ndarray) -> float:
        return float(self.log.masses @ (chances * self.costs).sum(1))

    def permits(self, chances: np.ndarray) -> bool:
        barred = self.log.masses @ (chances * ~self.allowed).sum(1)
        return bool(
            barred < _LEEWAY and self.spent(chances) <= self.budget + _LEEWAY * abs(self.budget)
        )

    def in_turn(
        self, groups: list[tuple[np.ndarray, int]], weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Each group's eligible members get its action while the budget lasts, the last ones at random.

        With `weights` for the rows, agents count by those too.
        """
        log, chances, least = self.log, self.nothing.copy(), self.costs[:, self.reference]
        weights = np.ones(len(log)) if weights is None else weights

        def totals(values: np.ndarray) -> np.ndarray:
            return np.bincount(log.step, log.masses * weights * values)

        left = totals(self.budgets - least) if np.isfinite(self.budget) else np.inf
        for members, action in groups:
            members = members & self.allowed[:, action]
            needed = totals(members * (self.costs[:, action] - least))
            shares = np.where(needed > 0, np.clip(left, 0, needed) / needed.clip(min=1e-300), 1)
            left = left - shares * needed
            chances[:, self.reference] -= (served := members * shares[log.step])
            chances[:, action] += served
        return chances
