"""Ridge regression on explicit features, in blocks whose ridges maximise the marginal likelihood."""

from collections.abc import Callable, Sequence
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
        cls, gram: Tensor, moment: Tensor, blocks: Tensor, priors: Tensor, variance: Tensor | float
    ) -> "Posterior":
        """One of MacKay's fixed-point steps.

        Args:
            gram, moment: F.T @ F and F.T @ y, with each row divided by its noise's deviation.
                If y has several columns, they share the priors.
            blocks: the block of each feature.
            variance: that of the targets.
        """
        ridges, lower = _ridges(gram, priors[blocks]), precision_factor(gram, priors[blocks])
        covariance = torch.cholesky_inverse(lower)
        mean, used = covariance @ moment, 1 - covariance.diagonal() * ridges
        squares = mean.square() if mean.ndim == 1 else mean.square().mean(1)
        squares = blocks.bincount(squares) + _USUAL_PRIOR * (variance + LEAST_VARIANCE)
        return cls(mean, lower, squares / (blocks.bincount(used) + 1), float(used.sum()))

    def cost(self, blocks: Tensor) -> float:
        """What the weights take off the log likelihood, by Laplace's approximation."""
        priors = self.priors[blocks]
        return float(
            (self.lower.diagonal().log() + (priors.log() + self.mean**2 / priors) / 2).sum()
        )

    def log_odds(self, blocks: Tensor, chosen: Tensor) -> float:
        """That the `chosen` weights are not zero, by the Savage-Dickey ratio."""
        mean, covariance = self.mean[chosen], torch.cholesky_inverse(self.lower)[chosen][:, chosen]
        narrowing = covariance.logdet() - self.priors[blocks[chosen]].log().sum()
        return float(mean @ torch.linalg.solve(covariance, mean) + narrowing) / 2

    def deviations(self, normal: Tensor) -> Tensor:
        """Turns (features, m) standard normal numbers into m draws of the weights, less the mean."""
        return torch.linalg.solve_triangular(self.lower.T, normal, upper=True)


def maximise_evidence(
    gram: Tensor,
    moment: Tensor,
    blocks: Tensor,
    steps: int,
    variance: Tensor | float = 0.0,
    noise_after: Callable[[Posterior], Tensor] | None = None,
    priors: Tensor | None = None,
) -> Posterior:
    """Repeats `Posterior.of`, for rows that are not yet divided by their noise's deviation.

    The noise's variance is one, unless `noise_after` estimates it from each fit.
    """
    noise = gram.new_ones(()) if noise_after is None else variance + LEAST_VARIANCE
    if priors is None:
        priors = noise * gram.new_ones(len(blocks.bincount()))
    for _ in range(steps):
        fit = Posterior.of(gram / noise, moment / noise, blocks, priors, variance)
        priors = fit.priors
        if noise_after is not None:
            noise = noise_after(fit)
    return fit


class BlockRidge(NamedTuple):
    """Fits of several targets. `inflation` is how much fitting has shrunk their residuals' squares."""

    posteriors: list[Posterior]
    residuals: Tensor
    inflation: Tensor

    @classmethod
    def fit(cls, blocks: Sequence[Tensor], targets: Tensor) -> "BlockRidge":
        """`blocks` are (n, any) features, and `targets` are (n, c)."""
        design, numbers = torch.cat(list(blocks), dim=1), block_numbers(blocks)
        gram = design.T @ design

        def posterior(target: Tensor, moment: Tensor) -> Posterior:
            def noise_after(fit: Posterior) -> Tensor:
                squares = (target - design @ fit.mean).square().sum()
                return squares / (len(target) - fit.freedom) + LEAST_VARIANCE

            return maximise_evidence(gram, moment, numbers, 3, target.var(), noise_after)

        posteriors = list(map(posterior, targets.T, targets.T @ design))
        used = targets.new_tensor([each.freedom for each in posteriors]) / len(targets)
        return cls(posteriors, targets - design @ weights_of(posteriors), 1 / (1 - used))

    @property
    def left_out_variances(self) -> Tensor:
        """Each target's squared error on new rows, by generalised cross-validation."""
        return (self.residuals * self.inflation).square().mean(0)


def precision_factor(gram: Tensor, priors: Tensor) -> Tensor:
    """`Posterior.lower`, for each feature's prior variance."""
    return torch.linalg.cholesky(gram + _ridges(gram, priors).diag())


def _ridges(gram: Tensor, priors: Tensor) -> Tensor:
    return 1 / priors + 1e-13 * gram.trace()


def weights_of(posteriors: Sequence[Posterior]) -> Tensor:
    return torch.column_stack([each.mean for each in posteriors])


def block_numbers(blocks: Sequence[Tensor]) -> Tensor:
    return torch.repeat_interleave(blocks[0].new_tensor([each.shape[1] for each in blocks]).long())
