"""Reductions over transitions.

The solvers and the Bellman loop reduce over rows only through this class, so they need
not know whether other processes hold rows too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.parallel.ranks import SOLO, Ranks


@dataclass(frozen=True)
class RowPartition:
    """Divides `count` rows among `ranks` in consecutive slices. One process needs no `count`."""

    ranks: Ranks = SOLO
    count: int = 0

    @property
    def own(self) -> slice:
        return self.ranks.part_of(self.count) if self.is_shared else slice(0, None)

    @property
    def is_shared(self) -> bool:
        return self.ranks.size > 1

    def total(self, part: Tensor) -> Tensor:
        """The sum of every process's `part`."""
        return self.ranks.reduce(part.clone()) if self.is_shared else part

    def agreed(self, tensor: Tensor) -> Tensor:
        """The leader's `tensor` on every rank, for values that each might round differently."""
        return self.total(tensor if self.ranks.is_leader else torch.zeros_like(tensor))

    def whole(self, rows: Tensor) -> Tensor:
        """The rows of all ranks, in order."""
        if not self.is_shared:
            return rows
        whole = rows.new_zeros(self.count, *rows.shape[1:])
        whole[self.own] = rows
        return self.ranks.reduce(whole)

    def collect(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """whole(rows)[numbers], without exchanging the others."""
        if not self.is_shared:
            return rows[numbers]
        places = numbers - self.own.start
        nearest = places.clamp(0, len(rows) - 1)
        return self.total(rows[nearest].where((nearest == places)[:, None], 0))

    def sum(self, rows: Tensor) -> Tensor:
        return self.total(rows.sum(0))

    def min(self, rows: Tensor) -> Tensor:
        return self.ranks.reduce(rows.amin(0), "MIN")

    def max(self, rows: Tensor) -> Tensor:
        return self.ranks.reduce(rows.amax(0), "MAX")

    def mean(self, rows: Tensor) -> Tensor:
        return self.sum(rows) / (self.count or len(rows))

    def std(self, rows: Tensor) -> Tensor:
        return self.mean((rows - self.mean(rows)).square()).sqrt()

    def norm(self, rows: Tensor) -> Tensor:
        return self.sum(rows.square()).sqrt()

    def relative(self, errors: Tensor, targets: Tensor) -> float:
        """The largest ratio, over the columns, of the norm of `errors` to the norm of `targets`."""
        return float((self.norm(errors) / self.norm(targets).clamp_min(1e-300)).max())

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        """The sum of the rows' outer products, left.T @ right."""
        return self.total(left.T @ right)


UNSHARED = RowPartition()
