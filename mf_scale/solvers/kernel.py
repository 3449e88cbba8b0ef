"""The outer kernel, on pairs of a point and one of A classes (for Q, the actions)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products_torch import kernel_matrix


class Pairs(NamedTuple):
    """(n, r) float64 points, already divided by their lengthscales, and their (n,) classes."""

    points: Tensor
    classes: Tensor

    def take(self, rows: Tensor | slice) -> "Pairs":
        return Pairs(self.points[rows], self.classes[rows])


class Term(NamedTuple):
    """coupling[a, a'] * k(x_i, y_j)."""

    x: Tensor
    y: Tensor
    coupling: Tensor


@dataclass(frozen=True)
class PairKernel:
    """A kernel written as a sum of terms, so that backends need to know nothing of classes.

    With a `share`, it is B(a, a') k(x, x'), where B is 1 within a class and `share` between two.
    With None, each class has its own copy of the space, at right angles to the others, and k acts
    on the distance or inner product there. That is the paper's kernel.
    """

    name: str
    classes: int
    share: float | None
    variance: float = 1.0

    def terms(self, x: Tensor, y: Tensor) -> list[Term]:
        same = self.variance * torch.eye(self.classes, dtype=x.dtype, device=x.device)
        different = self.variance - same
        if self.share is not None:
            return [Term(x, y, same + self.share * different)]
        if self.name == "linear" or self.classes == 1:
            return [Term(x, y, same)]
        # Between copies the squared distance is |x|^2 + |y|^2, as from (|x|, 0) to (0, |y|).
        x_apart = torch.column_stack([x.norm(dim=1), x.new_zeros(len(x))])
        y_apart = torch.column_stack([y.new_zeros(len(y)), y.norm(dim=1)])
        return [Term(x, y, same), Term(x_apart, y_apart, different)]

    def matrix(self, left: Pairs, right: Pairs) -> Tensor:
        """The dense block K(left, right)."""
        first, *rest = (
            kernel_matrix(self.name, x, y).mul_(coupling[:, right.classes][left.classes])
            for x, y, coupling in self.terms(left.points, right.points)
        )
        return sum(rest, first)

    def diagonal(self, points: Tensor) -> Tensor:
        ones = points.new_ones(len(points))
        return self.variance * (points.square().sum(1) if self.name == "linear" else ones)
