"""How far outcomes fall from their mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity, second_moments
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.ridge.evidence import LEAST_VARIANCE

_PRIOR_ROWS, _MOST_RATIO, _MOST_MISFIT = 20, 10, 20


@dataclass(frozen=True, eq=False)
class Scatter:
    """A typical `covariance`, and log variances that are quadratic in the coordinates."""

    covariance: Tensor
    slopes: Tensor

    @classmethod
    def fit(cls, points: Tensor, taken: Tensor, errors: Tensor) -> "Scatter":
        covariance = second_moments(errors) + LEAST_VARIANCE * identity(errors)
        ratios = (errors.square() + LEAST_VARIANCE) / covariance.diagonal()
        design = _design(points, taken)
        information = design.T @ design + _PRIOR_ROWS * identity(design)
        slopes = errors.new_zeros(design.shape[1], errors.shape[1])
        for _ in range(8):  # Damped Fisher scoring for a gamma regression.
            misfits = (ratios * (-design @ slopes).exp()).clamp_max(_MOST_MISFIT) - 1
            score = design.T @ misfits - _PRIOR_ROWS * slopes
            slopes += 0.7 * torch.linalg.solve(information, score)
        return cls(covariance, slopes)

    def ratios(self, points: Tensor, taken: Tensor) -> Tensor:
        """Each outcome's variance there, over its typical one."""
        return (_design(points, taken) @ self.slopes).exp().clamp(1 / _MOST_RATIO, _MOST_RATIO)

    def variances(self, points: Tensor, taken: Tensor) -> Tensor:
        return self.ratios(points, taken) * self.covariance.diagonal()

    def precisions(self, rows: Observed) -> Tensor:
        """One over the variances. A step that ends its episode has none."""
        precisions = 1 / self.variances(rows.before, rows.taken)
        precisions[:, : rows.width] *= rows.continues[:, None]
        return precisions


def _design(points: Tensor, taken: Tensor) -> Tensor:
    return torch.cat([squashed_polynomial(points, 2).T, taken.T]).T
