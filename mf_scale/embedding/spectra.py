"""Frequencies from a kernel's spectral density."""

import numpy as np
from scipy import special
from scipy.stats import qmc

from mf_scale.kernels import MATERN_NU

_OCTAVES = (-2, 1)  # "multiscale" mixes RBF kernels from a quarter of the lengthscale to twice it.


def draw_frequencies(name: str, width: int, count: int, seed: int) -> np.ndarray:
    """(count, width) angular frequencies at unit lengthscale.

    Scrambled Sobol points cover the density more evenly than independent draws, and are unbiased.
    """
    rng = np.random.default_rng([seed, 2])
    if width < qmc.Sobol.MAXDIM:
        points = qmc.Sobol(width + 1, rng=rng).random_base2((count - 1).bit_length())[:count]
    else:
        points = rng.random((count, width + 1))
    points = points.clip(2**-32, 1 - 2**-32)
    mixing, gaussian = points[:, :1], special.ndtri(points[:, 1:])
    if name == "rbf":
        return gaussian
    if name == "multiscale":
        return gaussian / 2 ** np.interp(mixing, (0, 1), _OCTAVES)
    nu = MATERN_NU[name]
    return gaussian / np.sqrt(special.gammaincinv(nu, mixing) / nu)  # Student-t, 2 nu degrees.
