"""Polynomials of standardised coordinates, which stay bounded far from the log."""

from functools import reduce
from itertools import combinations_with_replacement

import torch
from torch import Tensor


def squashed(points: Tensor) -> Tensor:
    """Nearly unchanged near zero, and within 4 of it everywhere."""
    return points * (1 + (points / 4).square()).rsqrt()


def monomials(points: Tensor, degree: int) -> Tensor:
    """All products of `degree` squashed columns."""
    columns = squashed(points).unbind(1)
    terms = combinations_with_replacement(columns, degree)
    return torch.column_stack([points[:, :0], *(reduce(torch.mul, each) for each in terms)])


def with_constant(points: Tensor) -> Tensor:
    return torch.column_stack([points.new_ones(len(points)), points])


def polynomial(points: Tensor) -> Tensor:
    """[1, points, monomials], up to degree 4, or 3 if that would make too many."""
    degrees = range(2, 5 if points.shape[1] < 4 else 4)
    return torch.cat([with_constant(points), *(monomials(points, each) for each in degrees)], dim=1)
