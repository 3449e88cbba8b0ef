"""Reductions over transitions.

The solvers and the Bellman loop reduce over rows only through this class, so they need
not know whether other processes hold rows too.
"""

from torch import Tensor


class Group:
    """The processes that share a batch's rows: here, only this one."""

    def total(self, part: Tensor) -> Tensor:
        """The sum of every process's `part`."""
        return part

    def sum(self, rows: Tensor) -> Tensor:
        return self.total(rows.sum(0))

    def min(self, rows: Tensor) -> Tensor:
        return rows.amin(0)

    def max(self, rows: Tensor) -> Tensor:
        return rows.amax(0)

    def mean(self, rows: Tensor) -> Tensor:
        return self.sum(rows) / self.sum(rows.new_ones(len(rows)))

    def std(self, rows: Tensor) -> Tensor:
        return self.mean((rows - self.mean(rows)).square()).sqrt()

    def norm(self, rows: Tensor) -> Tensor:
        return self.sum(rows.square()).sqrt()

    def relative(self, errors: Tensor, targets: Tensor) -> float:
        """The ratio of their norms, in the worst column."""
        return float((self.norm(errors) / self.norm(targets).clamp_min(1e-300)).max())

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        """The sum of the rows' outer products, left.T @ right."""
        return self.total(left.T @ right)


ALONE = Group()
