"""Gaussian bumps on a few standardised columns."""

import torch
from torch import Tensor

_LEAST_EXPONENT = -90.0  # Subnormal numbers would be slow.


def with_bumps(table: Tensor, quadratics: Tensor) -> Tensor:
    """[1, x, exp([1, x, x^2] @ quadratics)], where x is as many first columns as that needs."""
    points = table[:, : len(quadratics) // 2]
    linear = torch.cat([torch.ones_like(points[:, :1]), points], dim=1)
    exponents = torch.cat([linear, points.square()], dim=1) @ quadratics
    return torch.cat([linear, exponents.clamp_min_(_LEAST_EXPONENT).exp_()], dim=1)
