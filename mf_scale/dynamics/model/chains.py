"""A log as runs of successive steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.observed import Layout, Observed

MOST_LAGS = 6
_MANY_STARTS = 0.6
_SAME = 1e-3  # Coordinates that are closer than this are those of one population, given twice.


def are_first(before: Tensor, after: Tensor, terminal: np.ndarray) -> Tensor:
    """Flags for the rows, in time order, that do not begin where the one before them ended."""
    differs = ((before[1:] - after[:-1]).abs() > _SAME).any(1)
    return pad(differs | differs.new_tensor(terminal[:-1]), (1, 0), value=True)


def earlier_rows(is_first: Tensor) -> Tensor:
    """(n, MOST_LAGS) the rows before each in its chain, latest first, or -1."""
    rows = is_first.new_ones(len(is_first)).cumsum(0) - 1
    earlier = rows[:, None] - 1 - rows.new_tensor(range(MOST_LAGS))
    return earlier.where(earlier >= (rows * is_first).cummax(0).values[:, None], -1)


@dataclass(frozen=True, eq=False)
class Chains:
    """Each row begins with the population that the row before it ends with, unless it `is_first`.

    A chain of m rows has m + 1 nodes, one for each of its populations.

    Attributes:
        log: the rows, in the view's coordinates.
        past: (n, MOST_LAGS) the numbers of the earlier actions, latest first, or -1 if unknown.
        sizes: (n, 2) the agents before and after each step.
    """

    log: Observed
    is_first: Tensor
    past: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, log: Observed, is_first: Tensor, sizes: Tensor) -> "Chains":
        earlier = earlier_rows(is_first)
        return cls(log, is_first, torch.where(earlier >= 0, log.action[earlier], -1), sizes)

    def __len__(self) -> int:
        return len(self.log)

    def take(self, rows: Tensor) -> "Chains":
        """Chains are cut where the rows are not successive."""
        is_first = self.is_first[rows] | (rows.diff(prepend=rows[:1]) != 1)
        return Chains(self.log.take(rows), is_first, self.past[rows], self.sizes[rows])

    @cached_property
    def are_short(self) -> bool:
        """Then the agents are the only look, and score matching allows for what the action reveals."""
        return bool(self.is_first.double().mean() > _MANY_STARTS)

    @cached_property
    def at(self) -> Tensor:
        """(n,) the node at which each row begins. It ends at the next one."""
        return (1 + self.is_first).cumsum(0) - 2

    @cached_property
    def starts(self) -> Tensor:
        """The nodes that no step leads to. The filler after an ending is one."""
        return torch.cat([self.at[self.is_first], self.at[self.log.continues == 0] + 1])

    @cached_property
    def seen(self) -> Tensor:
        """Each node's coordinates, as its agents show them."""
        return self.at_nodes(self.log.before, self.log.after)[:, : self.log.layout.seen]

    def at_nodes(self, before: Tensor, after: Tensor) -> Tensor:
        nodes = before.new_empty(int(self.at[-1]) + 2, *before.shape[1:])
        return nodes.index_copy_(0, self.at + 1, after).index_copy_(0, self.at, before)

    def states(self, layout: Layout, means: Tensor) -> Observed:
        """The rows as whole states, given each node's moving columns."""
        log, k = self.log, layout.seen
        past = pad(log.design.lasting, (0, 0, 0, 1))[self.past[:, : layout.lags]].flatten(1)
        before = torch.cat([means[self.at], log.before[:, k:], past], dim=1)
        after = means[self.at + 1], log.after[:, k:], layout.next_past(before, log.taken)
        return replace(log, before=before, after=torch.cat(after, dim=1), layout=layout)
