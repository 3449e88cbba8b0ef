"""How the coordinates' sampling noise differs between populations."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.algebra import identity, least_squares
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import square_root
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.latent import LatentView, straightened, straightened_error
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.runtime.devices import CPU

_DEGREE = 3


def fit_local_noise(
    view: LatentView, summaries: Summaries, states: np.ndarray, linear: Tensor
) -> Tensor:
    """The weights for `local_noise`. A moment's error grows with its column's spread.

    `linear` has the coordinates of the populations numbered `states`, before the straightening.
    """
    moments, covariance = summaries.read(states, CPU, True)[0], summaries.noise.joint_covariance()
    sizes = moments.new_tensor(summaries.sizes[states])
    own, width = moments.shape[1], len(view.mean)
    both = torch.block_diag(identity(moments), view.basis[own:width])
    errors = square_root(both.T @ covariance[:width, :width] @ both)
    spreads = means_and_spreads(moments)[:, own // 2 :].repeat(1, 2)
    scales = (spreads / spreads.square().mean(0).sqrt(), (sizes * (1 / sizes).mean()).rsqrt())
    total = linear.new_zeros(len(linear), view.width, view.width)
    for error in errors:
        shift = scales[1][:, None] * ((scales[0] * error[:own]) @ view.basis[:own] + error[own:])
        moved = straightened_error(linear, shift, view.curves)
        total += moved[:, :, None] * moved[:, None]
    terms = squashed_polynomial(straightened(linear, view.curves), _DEGREE)
    return least_squares(terms, total.flatten(1), ridge=1e-4)


def local_noise(points: Tensor, weights: Tensor) -> Tensor:
    """(m, k, k) covariances, which are cubic in the coordinates."""
    return (squashed_polynomial(points, _DEGREE) @ weights).unflatten(1, (points.shape[1],) * 2)
