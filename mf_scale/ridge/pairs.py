"""The outer kernel, on pairs of a point and one of A classes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.products_torch import torch_product
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.stationary import Radial
from mf_scale.runtime.sampling import pick_evenly, pick_rows


class Pairs(NamedTuple):
    """(n, r) float64 points, already divided by their lengthscales, and their (n,) classes."""

    points: Tensor
    classes: Tensor

    @classmethod
    def of(cls, points: Tensor) -> "Pairs":
        """All in one class."""
        return cls(points, points.new_zeros(len(points), dtype=torch.int64))

    def take(self, rows: Tensor | slice) -> "Pairs":
        return Pairs(self.points[rows], self.classes[rows])


class LazyPairs(NamedTuple):
    """Pairs whose points are not held. `read` computes those of some rows, whenever they are taken."""

    read: Callable[[Tensor | slice], Tensor]
    classes: Tensor

    @classmethod
    def of(
        cls, read: Callable[[Tensor | slice], Tensor], count: int, device: torch.device
    ) -> "LazyPairs":
        """All in one class."""
        return cls(read, torch.zeros(1, dtype=torch.int64, device=device).expand(count))

    def take(self, rows: Tensor | slice) -> Pairs:
        return Pairs(self.read(rows), self.classes[rows].contiguous())


AnyPairs = Pairs | LazyPairs


def thinned(pairs: AnyPairs) -> Pairs:
    """A few thousand at most, at even steps."""
    return pairs.take(slice(0, None, len(pairs.classes) // 4096 + 1))


class Coupling(NamedTuple):
    """A term's factor within a class, and between two."""

    same: float
    different: float


@dataclass(frozen=True)
class PairKernel:
    """A kernel on pairs, built from the unscaled kernel k = `base` on points.

    With a `share`, it is B(a, a') k(x, x'), where B is 1 within a class and `share` between two.
    With None, each class has its own copy of the space, at right angles to the others, and k acts
    on the distance or inner product there. That is the paper's kernel.

    Both are written as a sum of terms coupling(a, a') k(left, right), so that backends need not
    know about classes.
    """

    base: Kernel
    classes: int
    share: float | None
    variance: float = 1.0

    @property
    def couplings(self) -> list[Coupling]:
        """One for each term."""
        if self.share is None and isinstance(self.base, Radial) and self.classes > 1:
            return [Coupling(self.variance, 0.0), Coupling(0.0, self.variance)]
        return [Coupling(self.variance, self.variance * (self.share or 0.0))]

    @property
    def terms(self) -> int:
        return len(self.couplings)

    def lefts(self, points: Tensor) -> list[Tensor]:
        """Each term's left argument."""
        if self.terms == 1:
            return [points]
        # Between copies the squared distance is |x|^2 + |y|^2, as from (|x|, 0) to (0, |y|).
        return [points, torch.column_stack([points.norm(dim=1), points.new_zeros(len(points))])]

    def rights(self, pairs: Pairs) -> list[Tensor]:
        first, *rest = self.lefts(pairs.points)
        return [first, *(apart.flip(1) for apart in rest)]

    def factors(self, pairs: Pairs) -> list[Tensor]:
        """Each term's (A, n) coupling of every class with the classes of `pairs`."""
        is_same = torch.arange(self.classes, device=pairs.classes.device)[:, None] == pairs.classes
        return [
            pairs.points.new_full(is_same.shape, different).masked_fill_(is_same, same)
            for same, different in self.couplings
        ]

    def pick_evenly(self, pairs: AnyPairs, most: int, seed: int) -> np.ndarray:
        """The numbers of some pairs. The classes give them in turn, so that a rare one is covered."""
        if self.classes == 1:  # The same rows, without reading every row's class.
            return pick_rows(len(pairs.classes), most, seed)
        return pick_evenly(pairs.classes.numpy(force=True), most, seed)

    def matrix(self, left: Pairs, right: Pairs) -> Tensor:
        return Columns(self, right)(left)

    def distances(self, pairs: Pairs, classes: Tensor) -> Tensor:
        """The kernel's squared distance from each pair to the same point with another class."""
        if self.share is not None:
            return self.diagonal(pairs) * (pairs.classes != classes) * (2 - 2 * self.share)
        others = pairs._replace(classes=classes)
        across = self.matrix(pairs, others).diagonal()
        return self.diagonal(pairs) + self.diagonal(others) - 2 * across

    def diagonal(self, pairs: Pairs) -> Tensor:
        return self.variance * self.base.diagonal(pairs.points)


class Columns:
    """Dense float64 blocks K(., pairs), with the work on `pairs` done once."""

    def __init__(self, kernel: PairKernel, pairs: Pairs) -> None:
        self._kernel, self._factors = kernel, kernel.factors(pairs)
        self._products = [torch_product(kernel.base, y) for y in kernel.rights(pairs)]

    def __call__(self, left: Pairs) -> Tensor:
        factors = (each.index_select(0, left.classes) for each in self._factors)
        return self._coupled(left.points, factors)

    def differences(self, left: Pairs, classes: Tensor) -> Tensor:
        """The block for `left`, less that for the same points with other classes."""
        factors = (
            each.index_select(0, left.classes) - each.index_select(0, classes)
            for each in self._factors
        )
        return self._coupled(left.points, factors)

    def _coupled(self, points: Tensor, factors: Iterable[Tensor]) -> Tensor:
        first, *rest = map(Tensor.mul_, self.uncoupled(points), factors)
        return sum(rest, first)

    def uncoupled(self, points: Tensor) -> list[Tensor]:
        """Each term's k(left, right)."""
        lefts = self._kernel.lefts(points)
        return [product.matrix(x) for product, x in zip(self._products, lefts, strict=True)]
