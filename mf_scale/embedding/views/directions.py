"""The directions in which populations' embeddings differ."""

import math

import torch
from torch import Tensor

_VARIANCE_KEPT = 0.999
_WIDEST_DENOISED = 1024  # Longer embeddings are first cut to this many principal directions.
_LEAST_SHRINKAGE = 1e-3
# Floors on the noise in any direction, as shares of the noise's total and of the data's.
_NOISE_FLOORS = 2e-4, 2e-7


def principal_directions(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The variances, largest first, and the (D, k) directions of centred (n, D) rows."""
    count, width = centred.shape
    if count < width:
        squares, loadings = torch.linalg.eigh(centred @ centred.T)
        squares, loadings = squares.flip(0).clamp_min(0), loadings.flip(1)
        lengths = torch.where(squares > 1e-12 * squares[0], squares.rsqrt(), 0)
        return squares / max(count - 1, 1), centred.T @ (loadings * lengths)
    variances, directions = torch.linalg.eigh(centred.T @ centred / (count - 1))
    return variances.flip(0).clamp_min(0), directions.flip(1)


def clearest_directions(
    centred: Tensor, noise: Tensor, draws: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`clearest_of`, for an error whose covariance is noise.T @ noise."""
    if centred.shape[1] <= _WIDEST_DENOISED:
        return clearest_of(centred, noise.T @ noise, draws)
    span = principal_directions(centred)[1][:, :_WIDEST_DENOISED]
    variances, directions, signal = clearest_directions(centred @ span, noise @ span, draws)
    return variances, span @ directions, signal


def clearest_of(centred: Tensor, noise: Tensor, draws: int) -> tuple[Tensor, Tensor, Tensor]:
    """The directions in which rows differ most, relative to their sampling noise.

    This is the generalised eigenproblem of the two covariances. Unlike principal directions, these
    combine features so that their errors cancel, and they find faint signals that are measured well.

    Args:
        centred: (n, D) rows.
        noise: (D, D) the covariance of a row's error.
        draws: how many errors that covariance was estimated from.

    Returns:
        The variances, largest first and in units of the noise; the (D, k) directions; and the share
        of each variance that is signal, which is nearly zero where chance explains it.
    """
    total = centred.T @ centred / max(len(centred) - 1, 1)
    floor = _NOISE_FLOORS[0] * noise.trace() + _NOISE_FLOORS[1] * total.trace() + 1e-12
    identity = torch.ones_like(noise[0]).diag()
    upper = torch.linalg.cholesky(noise + floor * identity, upper=True)
    whitening = torch.linalg.solve_triangular(upper, identity, upper=True)
    variances, rotation = torch.linalg.eigh(whitening.T @ total @ whitening)
    variances, directions = variances.flip(0).clamp_min(0), whitening @ rotation.flip(1)
    signal = 1 - (1 - floor * directions.square().sum(0)) / variances.clamp_min(1e-300)
    # Pure noise gives variances up to the Marchenko-Pastur edge. Both covariances are estimates,
    # so both edges are multiplied.
    freedom = max(len(noise) - float(floor * whitening.square().sum()), 0)
    edge = 1.1 * math.prod((1 + math.sqrt(freedom / rows)) ** 2 for rows in (len(centred), draws))
    is_clear = (signal > 1 - 1 / edge) & (variances > 1e-6 * variances[0])
    return variances, directions, torch.where(is_clear, signal, _LEAST_SHRINKAGE)


def leading(variances: Tensor) -> int:
    """How many of the first directions hold nearly all the variance."""
    cumulative = variances.cumsum(0)
    return int((cumulative < _VARIANCE_KEPT * cumulative[-1]).sum()) + 1
