"""Two samples dealt into groups of one size, and statistics of the ways to reassign the groups."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_MOST_GROUPS = 256, 1024  # Of the smaller sample and of the larger one.


@dataclass(frozen=True, eq=False)
class Groups:
    """The smaller sample's groups come first. Each sample's last one holds the rows left over.

    Attributes:
        sizes: of each sample's groups.
        chosen: (assignments, groups) ones for those that make the smaller sample. The first
            assignment is the true one, and none moves the rows left over.
        are_consecutive: whether each group is a run of rows, and not a random choice of them.
    """

    sizes: list[np.ndarray]
    chosen: Tensor
    are_consecutive: bool

    @classmethod
    def of(
        cls,
        lengths: tuple[int, int],
        block: int,
        permutations: int,
        rng: np.random.Generator,
        device: torch.device,
    ) -> "Groups":
        small, large = lengths
        size = max(small // max(small // block, 1), -(-small // _MOST_GROUPS[0]))
        counts = small // size, min(large // size, _MOST_GROUPS[1])
        sizes = [np.r_[[size] * k, n - k * size] for k, n in zip(counts, lengths, strict=True)]
        true = np.arange(sum(counts)) < counts[0]
        flags = np.vstack([true, rng.permuted(np.tile(true, (permutations, 1)), axis=1)])
        flags = np.insert(flags, [counts[0], sum(counts)], [True, False], axis=1)
        return cls(sizes, torch.as_tensor(flags, dtype=torch.float64, device=device), block > 1)

    @cached_property
    def rows(self) -> int:
        return int(sum(map(np.sum, self.sizes)))

    @cached_property
    def share(self) -> float:
        """The smaller sample's share of the rows."""
        return self.sizes[0].sum() / self.rows

    def totals(self, sums: Tensor) -> Tensor:
        """(2, any) for the smaller sample and the larger one."""
        return torch.stack([each.sum(0) for each in sums.tensor_split([len(self.sizes[0])])])

    def squared_norms(self, sums: Tensor) -> Tensor:
        """For each assignment, how far the smaller sample's sum of features is from its share."""
        squares = (self.chosen @ sums - self.share * sums.sum(0)).square().sum(1)
        if self.are_consecutive:
            squares = squares - self._neighbours(sums)
        return squares / (self.share * self.rows)

    def _neighbours(self, sums: Tensor) -> Tensor:
        """What neighbouring groups add to the squares by being more alike than other pairs are."""
        moved, firsts, weights = self._pairs
        sums = sums - sums[moved].mean(0)
        products, count = (sums[firsts] * sums[firsts + 1]).sum(1), len(moved)
        others = sums[moved].square().sum() + 2 * products.sum()
        return 2 * weights @ (products + others / (count * (count - 1) - 2 * len(firsts)))

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """The groups that move, the first of each pair of neighbours, and the pairs' weights."""
        moved = np.delete(np.arange(self.chosen.shape[1] - 1), len(self.sizes[0]) - 1)
        firsts, contrasts = moved[:-1][np.diff(moved) == 1], self.chosen - self.share
        return moved, firsts, contrasts[:, firsts] * contrasts[:, firsts + 1]

    def deviances(self, counts: Tensor) -> Tensor:
        """(assignments, events) binomial deviances, which are near chi-squared even for rare events."""
        totals, inside = counts.sum(0), self.chosen @ counts
        parts = (inside, self.share), (totals - inside, 1 - self.share)
        deviances = 2 * torch.add(*(n.xlogy(n / (share * totals)) for n, share in parts))
        return deviances / deviances.mean(0).clamp(min=1)  # Events in a series come in clusters.
