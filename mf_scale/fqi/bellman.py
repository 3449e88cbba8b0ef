"""The Bellman operator on logged transitions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.parallel.partition import UNSHARED, RowPartition

# From Q at the next states, with a column for each action, to the value after each pair.
Backup = Callable[[Tensor], Tensor]


def greedy(allowed: Tensor | None) -> Backup:
    """The backup of Q-iteration: the best allowed action."""
    if allowed is None:
        return lambda q: q.amax(1)
    return lambda q: q.masked_fill(~allowed, -math.inf).amax(1)


class Horizon(NamedTuple):
    """Only so many `steps` count, and they are discounted by `gamma`, which may be 1."""

    steps: int
    gamma: float

    @property
    def endless_gamma(self) -> float:
        """The discount that gives all the steps of an endless run the same total weight."""
        return 1 - 1 / float(np.sum(self.gamma ** np.arange(self.steps)))


def natural_bounds(rewards: np.ndarray, gamma: float, endless: bool) -> tuple[float, float]:
    """The range of a discounted return that never ends, or else of one that may end at any step."""
    low, high = float(rewards.min()), float(rewards.max())
    if endless:
        return low / (1 - gamma), high / (1 - gamma)
    return min(low, low / (1 - gamma)), max(high, high / (1 - gamma))


@dataclass(frozen=True, eq=False)
class Bellman:
    """The operator Q -> r + gamma * backup(Q), on some pairs.

    `continues` holds flags, or each pair's chance that the episode goes on.
    """

    rewards: Tensor
    continues: Tensor
    gamma: float
    backup: Backup
    bounds: tuple[float, float]
    partition: RowPartition = UNSHARED
    is_penalised: bool = False  # Then the rewards themselves may take Q to its floor.

    def targets(self, next_q: Tensor) -> Tensor:
        values = torch.where(self.continues > 0, self.backup(next_q), 0)
        return self.rewards + self.gamma * (self.continues * values)

    def slopes(self, next_q: Tensor) -> Tensor:
        """How far each target would rise with Q, if all of Q rose by one."""
        values, (low, high) = self.backup(next_q), self.bounds
        return self.gamma * (self.continues * ((low < values) & (values < high))).to(values)

    def constant_targets(self, q: float | None = None) -> Tensor:
        """The targets for a constant Q. By default it is the one that equals its own mean target.

        That start saves many steps, because a common shift of Q is the slowest error to decay.
        """
        if q is None:
            survival = self.partition.mean(self.continues.double())
            q = float(self.partition.mean(self.rewards) / (1 - self.gamma * survival))
        return self.rewards + self.gamma * (q * self.continues.double())

    def ran_to_bound(self, next_q: Tensor) -> bool:
        """Whether Q sits at a bound in a way that the logged rewards do not explain."""
        values, (low, high) = self.backup(next_q), self.bounds
        is_at_floor = not self.is_penalised and self._is_at(-values, -self.rewards, -low)
        return is_at_floor or self._is_at(values, self.rewards, high)

    def _is_at(self, values: Tensor, rewards: Tensor, ceiling: float) -> bool:
        def share(rows: Tensor) -> float:
            return float(self.partition.mean((rows * self.continues).double()))

        best = self.partition.max(rewards)
        span = best - self.partition.min(rewards)
        is_truncated, is_best = values >= ceiling, rewards >= best - 0.05 * span
        if share(is_truncated & ~is_best) > 0.1:
            return True
        # One state at the bound raises all the states that lead to it. That is plausible only if
        # the best reward is common enough to be earned at every step, as at a goal.
        is_lifted = values > ceiling - 0.05 * span / (1 - self.gamma)
        return share(is_truncated) > 0 and share(is_lifted) > 0.5 and share(is_best) < 0.1
