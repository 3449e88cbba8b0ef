"""Fitted Q-iteration: regress, truncate, back up, repeat."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mf_scale.fqi.anderson import Anderson
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.prepare import Fit, Regression
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.storage.archive import Tree

# From Q at the n next states, (n, A), to those states' values, (n,).
Backup = Callable[[Tensor], Tensor]

_USELESS_RESIDUAL = 0.01
_SLACK = 0.03  # While the targets still move, a solve may be off by this share of their change.


def greedy(allowed: Tensor | None) -> Backup:
    """The backup of Q-iteration: the best allowed action."""
    if allowed is None:
        return lambda q: q.amax(1)
    return lambda q: q.masked_fill(~allowed, -math.inf).amax(1)


def natural_bounds(
    rewards: Tensor, gamma: float, endless: bool, group: RowPartition = UNSHARED
) -> tuple[float, float]:
    """The range of a discounted return that never ends, or else of one that may end at any step."""
    low, high = float(group.min(rewards)), float(group.max(rewards))
    if endless:
        return low / (1 - gamma), high / (1 - gamma)
    return min(low, low / (1 - gamma)), max(high, high / (1 - gamma))


@dataclass(frozen=True, eq=False)
class Bellman:
    """The operator Q -> r + gamma * backup(Q), on the logged transitions."""

    rewards: Tensor
    continues: Tensor
    gamma: float
    backup: Backup
    bounds: tuple[float, float]
    group: RowPartition = UNSHARED

    def targets(self, next_q: Tensor) -> Tensor:
        return self.rewards + self.gamma * torch.where(self.continues, self.backup(next_q), 0)

    def slopes(self, next_q: Tensor) -> Tensor:
        """How far each target would rise with Q, if all of Q rose by one."""
        values, (low, high) = self.backup(next_q), self.bounds
        return self.gamma * (self.continues & (low < values) & (values < high)).to(values)

    def constant_solution(self) -> float:
        """The constant Q that equals its own mean target. It spares the slowest mode's approach."""
        survival = self.group.mean(self.continues.double())
        return float(self.group.mean(self.rewards) / (1 - self.gamma * survival))

    def ran_to_bound(self, next_q: Tensor) -> bool:
        """Whether Q leans on a bound in a way that the logged rewards do not explain."""
        values, (low, high) = self.backup(next_q), self.bounds
        return self._leans(values, self.rewards, high) or self._leans(-values, -self.rewards, -low)

    def _leans(self, values: Tensor, rewards: Tensor, ceiling: float) -> bool:
        def share(rows: Tensor) -> float:
            return float(self.group.mean((rows & self.continues).double()))

        best = self.group.max(rewards)
        span = best - self.group.min(rewards)
        is_truncated, is_best = values >= ceiling, rewards >= best - 0.05 * span
        if share(is_truncated & ~is_best) > 0.1:
            return True
        # One state held at the bound lifts all that lead to it. That is sound only where the best
        # reward is common enough to be kept up, as at a goal or a set-point.
        is_lifted = values > ceiling - 0.05 * span / (1 - self.gamma)
        return share(is_truncated) > 0 and share(is_lifted) > 0.5 and share(is_best) < 0.1


@dataclass(eq=False)
class State:
    """All that the iteration needs in order to go on: tensors and numbers only.

    Attributes:
        targets: what the next step will regress on.
        anderson: the history behind accelerated steps, or None for plain ones.
        slack: the relative residual that is good enough for the next solve.
        errors: after each step, the estimated distance to the fixed point over the targets' spread.
        lowest_at: the place in `errors` of the last clear gain.
    """

    targets: Tensor
    anderson: Anderson | None = None
    slack: float = 0.0
    fit: Fit | None = None
    next_q: Tensor | None = None
    errors: list[float] = field(default_factory=list)
    lowest_at: int = 0

    def to_tree(self, group: RowPartition) -> Tree:
        return {
            "targets": group.whole(self.targets),
            "anderson": self.anderson and self.anderson.to_tree(group),
            "slack": self.slack,
            "errors": self.errors,
            "lowest_at": self.lowest_at,
        }

    @classmethod
    def from_tree(cls, tree: Tree, group: RowPartition, device: torch.device) -> "State":
        anderson = tree["anderson"] and Anderson.from_tree(tree["anderson"], group, device)
        return replace(
            cls(**tree), targets=tree["targets"][group.own].to(device), anderson=anderson
        )


def step(state: State, bellman: Bellman, regression: Regression) -> None:
    """One pass of Algorithm 1."""
    state.fit = regression.fit(state.targets, state.slack)
    state.next_q = regression.at_queries(state.fit)
    targets = bellman.targets(state.next_q.clamp(*bellman.bounds))
    group, change = bellman.group, targets - state.targets
    # A contraction's remaining error is at most its last change over 1 - gamma.
    remaining = group.max(change.abs()) / (1 - bellman.gamma)
    spread = torch.maximum(group.std(targets), 1e-7 * group.max(targets.abs())).clamp_min(1e-300)
    state.errors.append(float(remaining / spread))
    if state.anderson is not None and math.isfinite(state.errors[-1]):
        state.slack = _SLACK * min(float(group.std(change) / spread), 1)
        targets = state.anderson.next_point(
            state.targets, targets, bellman.slopes(state.next_q), group
        )
    state.targets = targets


def iterate(
    state: State,
    bellman: Bellman,
    regression: Regression,
    steps: int | None,
    tol: float,
    advance: Advance = ignore,
    before_step: Callable[[], None] = lambda: None,
) -> str:
    """Take `steps` steps or, with None, go on to the fixed point. Returns why it stopped."""
    horizon = 1 / (1 - bellman.gamma)
    limit = steps or min(100 + round(50 * horizon), 100_000)
    patience = 25 + round(3 * horizon)
    while len(state.errors) < limit:
        before_step()
        step(state, bellman, regression)
        advance(1)
        assert state.fit is not None
        error, solution = state.errors[-1], state.fit.solution
        if not math.isfinite(error):
            return "diverged"
        if not solution.converged and solution.residual > _USELESS_RESIDUAL:
            return "solver failed"
        if steps is None and error <= tol:
            if not solution.converged or solution.residual <= regression.tolerance:
                return "converged"
            state.slack = 0.0
        latest = len(state.errors) - 1
        if error < 0.99 * state.errors[state.lowest_at]:
            state.lowest_at = latest
        if steps is None and latest - state.lowest_at > patience:
            if state.anderson is None:
                return "cycling"
            # Only plain steps may find that there is no fixed point to reach.
            state.anderson, state.slack, state.lowest_at = None, 0.0, latest + 1
    return "step limit" if steps is None else "steps done"
