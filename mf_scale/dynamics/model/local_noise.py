"""How the coordinates' sampling noise differs between populations."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import square_root
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.latent import LatentView, straightened, straightened_error
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.ridge.algebra import identity, least_squares
from mf_scale.runtime.devices import CPU
from mf_scale.storage.records import stored

_DEGREE, _MOST_RATIO = 3, 5
_LEAST_NOISE = 1e-5  # A variance.


@stored()
@dataclass(frozen=True, eq=False)
class LocalNoise:
    """The error in what a population shows of its state.

    Attributes:
        covariance: for a typical state, and a population of so many `agents`.
        weights: they give each variance over the typical one, as a cubic in the state.
    """

    covariance: Tensor
    weights: Tensor
    agents: float

    @classmethod
    def of(cls, view: LatentView, sizes: Tensor) -> "LocalNoise":
        covariance = view.errors.T @ view.errors + _LEAST_NOISE * identity(view.errors)
        variances = view.local_noise[:, :: len(covariance) + 1]
        return cls(covariance, variances / covariance.diagonal(), float(1 / (1 / sizes).mean()))

    def deviations(self, states: Tensor, sizes: Tensor) -> Tensor:
        """(m, k) each error's deviation there, over the typical one."""
        ratios = squashed_polynomial(states[:, : len(self.covariance)], _DEGREE) @ self.weights
        return (ratios.clamp(1 / _MOST_RATIO, _MOST_RATIO) * self.agents / sizes[:, None]).sqrt()


def fit_local_noise(
    view: LatentView, summaries: Summaries, states: np.ndarray, linear: Tensor
) -> Tensor:
    """Weights for covariances that are cubic in the coordinates. An error grows with its column's spread.

    `linear` has the coordinates of the populations numbered `states`, before the straightening.
    """
    moments, covariance = summaries.read(states, CPU, True)[0], summaries.noise.joint_covariance()
    own, width = moments.shape[1], len(view.mean)
    both = torch.block_diag(identity(moments), view.basis[own:width])
    errors = square_root(both.T @ covariance[:width, :width] @ both)
    spreads = means_and_spreads(moments)[:, own // 2 :].repeat(1, 2)
    scales = (spreads / spreads.square().mean(0).sqrt()).nan_to_num()
    shifts = [(scales * each[:own]) @ view.basis[:own] + each[own:] for each in errors]
    moved = torch.stack([straightened_error(linear, each, view.curves) for each in shifts], dim=2)
    terms = squashed_polynomial(straightened(linear, view.curves), _DEGREE)
    return least_squares(terms, (moved @ moved.mT).flatten(1), ridge=1e-4)
