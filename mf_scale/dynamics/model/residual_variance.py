"""How far outcomes fall from their mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.model.observed import Layout
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.ridge.algebra import identity, second_moments
from mf_scale.ridge.evidence import LEAST_VARIANCE
from mf_scale.storage.records import stored

_PRIOR_ROWS, _MOST_RATIO, _MOST_MISFIT = 20, 10, 20


@stored()
@dataclass(frozen=True, eq=False)
class ResidualVariance:
    """A typical `covariance`, and log variances that are quadratic in what is visible of the state."""

    covariance: Tensor
    slopes: Tensor
    layout: Layout

    @classmethod
    def fit(
        cls, layout: Layout, points: Tensor, taken: Tensor, errors: Tensor
    ) -> "ResidualVariance":
        covariance = second_moments(errors) + LEAST_VARIANCE * identity(errors)
        slopes = errors.new_zeros(
            _design(layout.visible(points[:1]), taken[:1]).shape[1], errors.shape[1]
        )
        found, squares = cls(covariance, slopes, layout), errors.square() + LEAST_VARIANCE
        for _ in range(4):
            found = found.updated(
                points, taken, squares / found.at(points, taken), torch.ones_like(errors)
            )
        return found

    def updated(
        self, states: Tensor, taken: Tensor, misfits: Tensor, expected: Tensor
    ) -> "ResidualVariance":
        """One step of a gamma regression, toward squared errors over variances that are as `expected`."""
        design, misfits = (
            _design(self.layout.visible(states), taken),
            misfits.clamp_max(_MOST_MISFIT),
        )
        levels = (misfits.sum(0) + _PRIOR_ROWS) / (expected.sum(0) + _PRIOR_ROWS)
        scores = (misfits / levels - expected).T @ design - _PRIOR_ROWS * self.slopes.T
        weights = (expected + misfits / levels).T[:, None] / 2
        information = (design.T * weights) @ design + _PRIOR_ROWS * identity(design)
        slopes = self.slopes + torch.linalg.solve(information, scores).T
        return ResidualVariance(self.covariance * levels.outer(levels).sqrt(), slopes, self.layout)

    def ratios(self, states: Tensor, taken: Tensor) -> Tensor:
        """Each outcome's variance there, over its typical one."""
        exponents = _design(self.layout.visible(states), taken) @ self.slopes
        return exponents.exp().clamp(1 / _MOST_RATIO, _MOST_RATIO)

    def at(self, states: Tensor, taken: Tensor) -> Tensor:
        return self.ratios(states, taken) * self.covariance.diagonal()


def _design(points: Tensor, taken: Tensor) -> Tensor:
    return torch.cat([squashed_polynomial(points, 2).T, taken.T]).T
