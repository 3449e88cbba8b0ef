"""Ridge regression on explicit features, in blocks whose ridges maximise the marginal likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_VARIANCE = 1e-6  # For targets whose scale is about one.
# The prior variance of a block that the data says nothing about, over the targets' variance. If
# it could fall to zero, the fit would be sure of everything that it has not seen.
_USUAL_PRIOR = 0.003


class Posterior(NamedTuple):
    """The Gaussian posterior of the weights.

    Attributes:
        lower: the Cholesky factor of its precision.
        priors: each block's likeliest prior variance, given this fit.
        freedom: the effective number of parameters.
    """

    mean: Tensor
    lower: Tensor
    priors: Tensor
    freedom: float

    @classmethod
    def of(
        cls, gram: Tensor, moment: Tensor, blocks: Tensor, priors: Tensor, variance: Tensor
    ) -> "Posterior":
        """One of MacKay's fixed-point steps.

        Args:
            gram, moment: F.T @ F and F.T @ y, with each row divided by its noise's deviation.
            blocks: the block of each feature.
            variance: that of the targets.
        """
        ridges = 1 / priors[blocks] + 1e-13 * gram.trace()
        lower = torch.linalg.cholesky(gram + ridges.diag())
        covariance = torch.cholesky_inverse(lower)
        mean, used = covariance @ moment, 1 - covariance.diagonal() * ridges
        squares = blocks.bincount(mean.square()) + _USUAL_PRIOR * (variance + LEAST_VARIANCE)
        return cls(mean, lower, squares / (blocks.bincount(used) + 1), float(used.sum()))

    def deviations(self, normal: Tensor) -> Tensor:
        """Turns (features, m) standard normal numbers into m draws of the weights, less the mean."""
        return torch.linalg.solve_triangular(self.lower.T, normal, upper=True)


class BlockRidge(NamedTuple):
    """Fits of several targets. `inflation` is how much fitting has shrunk their residuals' squares."""

    posteriors: list[Posterior]
    residuals: Tensor
    inflation: Tensor

    @classmethod
    def fit(cls, blocks: Sequence[Tensor], targets: Tensor) -> "BlockRidge":
        """`blocks` are (n, any) features, and `targets` are (n, c)."""
        design, numbers = torch.cat(list(blocks), dim=1), block_numbers(blocks)
        gram, posteriors = design.T @ design, []
        for target, moment in zip(targets.T, targets.T @ design, strict=True):
            noise = (variance := target.var()) + LEAST_VARIANCE
            priors = noise.expand(len(blocks))
            for _ in range(3):
                fit = Posterior.of(gram / noise, moment / noise, numbers, priors, variance)
                squares = (target - design @ fit.mean).square().sum()
                noise, priors = squares / (len(target) - fit.freedom) + LEAST_VARIANCE, fit.priors
            posteriors.append(fit)
        used = targets.new_tensor([each.freedom for each in posteriors]) / len(targets)
        return cls(posteriors, targets - design @ weights_of(posteriors), 1 / (1 - used))

    @property
    def left_out_variances(self) -> Tensor:
        """Each target's squared error on new rows, by generalised cross-validation."""
        return (self.residuals * self.inflation).square().mean(0)


def weights_of(posteriors: Sequence[Posterior]) -> Tensor:
    return torch.column_stack([each.mean for each in posteriors])


def block_numbers(blocks: Sequence[Tensor]) -> Tensor:
    return torch.repeat_interleave(blocks[0].new_tensor([each.shape[1] for each in blocks]).long())
