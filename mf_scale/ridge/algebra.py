"""Small regressions and eigenproblems, on columns whose variance is about one."""

import torch
from torch import Tensor


def identity(like: Tensor) -> Tensor:
    """With as many columns as `like` has."""
    return like.new_ones(like.shape[-1]).diag()


def by_action(features: Tensor, taken: Tensor) -> Tensor:
    """A copy of the features for each action, which is zero in the other actions' rows."""
    return (taken[:, :, None] * features[:, None]).flatten(1)


def second_moments(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows)


def squared_distances(left: Tensor, right: Tensor) -> Tensor:
    norms = (left * left).sum(1, keepdim=True) + (right * right).sum(1)
    return torch.addmm(norms, left, right.T, alpha=-2)


def least_squares(features: Tensor, targets: Tensor, ridge: float = 1e-6) -> Tensor:
    gram = second_moments(features) + ridge * identity(features)
    return torch.linalg.solve(gram, features.T @ targets / len(features))


def residuals(features: Tensor, targets: Tensor) -> Tensor:
    return targets - features @ least_squares(features, targets)


def whitening(covariance: Tensor) -> Tensor:
    """The symmetric W with W @ covariance @ W = I."""
    variances, directions = torch.linalg.eigh(covariance)
    return (directions * (variances.clamp_min(0) + 1e-8).rsqrt()) @ directions.T


def largest_ratios(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor]:
    """The generalised eigenvalues of two covariances, largest first, and their directions."""
    white = whitening(bottom)
    ratios, directions = torch.linalg.eigh(white @ top @ white)
    return ratios.flip(0), white @ directions.flip(1)


def contrasts(table: Tensor) -> Tensor:
    """The principal directions in which the rows differ at all, largest first."""
    variances, directions = torch.linalg.eigh(second_moments(table - table.mean(0)))
    return directions[:, variances > 1e-10].flip(1)


def capped(covariance: Tensor, most: Tensor) -> Tensor:
    """`covariance`, lowered to `most` in each direction in which it is larger."""
    ratios, directions = largest_ratios(covariance, most)
    back = torch.linalg.inv(directions)
    return back.T @ (ratios.clamp(0, 1)[:, None] * back)


def cubature(covariance: Tensor) -> Tensor:
    """(2 k, k) equally weighted points with a mean of zero and this covariance."""
    root = len(covariance) ** 0.5 * covariance @ whitening(covariance)
    return torch.cat([root, -root])
