"""Polynomials of standardised coordinates, which stay bounded far from the log."""

from math import comb

import torch
from torch import Tensor


def squashed(points: Tensor) -> Tensor:
    """Nearly unchanged near zero, and within 4 of it everywhere."""
    return points * (1 + (points / 4).square()).rsqrt()


def monomials(points: Tensor, degree: int) -> Tensor:
    """All products of `degree` squashed columns."""
    return _powers(points, degree)[-1].T


def polynomial(points: Tensor) -> Tensor:
    """[1, points, monomials], up to degree 4, or 3 if that would make too many."""
    _, *higher = _powers(points, 4 if points.shape[1] < 4 else 3)
    return torch.cat([points.new_ones(1, len(points)), points.T, *higher]).T


def squashed_polynomial(points: Tensor, degree: int) -> Tensor:
    """[1, monomials], from degree 1 upward."""
    return torch.cat([points.new_ones(1, len(points)), *_powers(points, degree)]).T


def _powers(points: Tensor, degree: int) -> list[Tensor]:
    """The monomials of each degree in lexicographic order. They are rows, which multiply faster."""
    powers = [columns := squashed(points.T.contiguous())]
    for lower in range(1, degree):
        # Each column multiplies the last monomials, which are those without any earlier column.
        counts = (comb(len(columns) - k + lower - 1, lower) for k in range(len(columns)))
        products = (each * powers[-1][-count:] for each, count in zip(columns, counts, strict=True))
        powers.append(torch.cat([columns[:0], *products]))
    return powers
