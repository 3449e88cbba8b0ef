"""Polynomials of standardised coordinates, which stay bounded far from the log."""

from functools import cache
from itertools import combinations_with_replacement

import torch
from torch import Tensor


def squashed(points: Tensor) -> Tensor:
    """Nearly unchanged near zero, and within 4 of it everywhere."""
    return points * (points * points).mul_(1 / 16).add_(1.0).rsqrt_()


def monomials(points: Tensor, degree: int) -> Tensor:
    """All products of `degree` squashed columns."""
    return _products(points, range(degree, degree + 1)).T


def polynomial(points: Tensor, *more: Tensor) -> Tensor:
    """[1, points, monomials, more], up to degree 4, or 3 if that would make too many."""
    count, width = points.shape
    higher = _products(points, range(2, 5 if width < 4 else 4))
    return torch.cat([points.new_ones(1, count), points.T, higher, *(each.T for each in more)]).T


def squashed_polynomial(points: Tensor, degree: int) -> Tensor:
    """[1, monomials], from degree 1 upward."""
    return _products(points, range(degree + 1)).T


def _products(points: Tensor, degrees: range) -> Tensor:
    """The monomials as rows, which multiply faster than columns."""
    rows = torch.cat([squashed(points.T), points.new_ones(1, points.shape[0])])
    first, *others = _factors(points.shape[1], degrees, points.device)
    products = rows.index_select(0, first)
    for each in others:
        products *= rows.index_select(0, each)
    return products


@cache
def _factors(width: int, degrees: range, device: torch.device) -> tuple[Tensor, ...]:
    """Each monomial's first factor, its second, and so on. The number `width` stands for a 1."""
    terms = (term for each in degrees for term in combinations_with_replacement(range(width), each))
    padded = [term + (width,) * (degrees[-1] - len(term)) for term in terms]
    table = torch.tensor(padded, dtype=torch.int64, device=device).view(-1, degrees[-1])
    return table.T.contiguous().unbind()
