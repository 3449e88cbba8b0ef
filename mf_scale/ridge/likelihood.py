"""How well a kernel and a noise level suit some targets, as a Gaussian process would judge."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products.products_torch import TiledProduct
from mf_scale.kernels.stationary import Radial
from mf_scale.ridge.pairs import PairKernel, Pairs


class Likelihood(NamedTuple):
    """The log likelihood, up to a constant, and its derivatives by the logarithms of the settings.

    Attributes:
        by_noise: for the noise variance.
        by_scale: for a factor on all the lengthscales.
        by_column: (r,) for each one. These hold only for a kernel with a `share`.
    """

    value: float
    by_noise: float
    by_scale: float
    by_column: Tensor


def log_likelihood(
    kernel: PairKernel, pairs: Pairs, noise: float | Tensor, targets: Tensor
) -> Likelihood:
    """For each column of targets ~ N(0, amplitude^2 (K + diag(noise))), at its best amplitude.

    A linear kernel's lengthscales are never tuned, and their derivatives are given as zero.
    """
    lower = _factor(kernel, pairs, noise)
    inverse = torch.cholesky_inverse(lower)
    targets = targets.reshape(len(targets), -1)
    coefficients, (rows, count) = inverse @ targets, targets.shape
    misfits = (targets * coefficients).mean(0)
    value = -rows / 2 * misfits.log().sum() - count * lower.diagonal().log().sum()
    # Minus twice the derivative by each entry of the matrix.
    sensitivity = inverse.addmm_(coefficients / misfits, coefficients.T, beta=count, alpha=-1)
    gradients = [torch.zeros_like(pairs.points[0])]
    if isinstance(base := kernel.base, Radial):
        centred = pairs.points - (0 if kernel.share is None else pairs.points.mean(0))
        gradients = []
        terms = (
            kernel.lefts(centred),
            kernel.rights(pairs._replace(points=centred)),
            kernel.factors(pairs),
        )
        for x, y, factors in zip(*terms, strict=True):
            weights = base.slope(TiledProduct(base, y).stretched_distances(x)).mul_(sensitivity)
            weights *= factors.index_select(0, pairs.classes)
            # The sum of weights_ij (x_i - y_j)^2, for symmetric weights.
            squares = weights.sum(1) @ (x.square() + y.square()) - 2 * (x * (weights @ y)).sum(0)
            gradients.append(-squares / 2)
    by_scale = sum(float(gradient.sum()) for gradient in gradients)
    by_noise = -float((noise * sensitivity.diagonal()).sum()) / 2
    return Likelihood(float(value), by_noise, by_scale, gradients[0])


def left_out_errors(
    kernel: PairKernel, pairs: Pairs, noise: float | Tensor, targets: Tensor
) -> Tensor:
    """Each target, less its prediction from all the other rows."""
    inverse = torch.cholesky_inverse(_factor(kernel, pairs, noise))
    return (inverse / inverse.diagonal()[:, None]) @ targets


def _factor(kernel: PairKernel, pairs: Pairs, noise: float | Tensor) -> Tensor:
    matrix = kernel.matrix(pairs, pairs)
    matrix.diagonal().add_(noise)
    return torch.linalg.cholesky(matrix)
