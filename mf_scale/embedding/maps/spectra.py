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
        return gaussian / 2 ** np.interp(mixing, (0, 1), _OCTAVES) * _focus(width, count, rng)
    nu = MATERN_NU[name]
    return gaussian / np.sqrt(special.gammaincinv(nu, mixing) / nu)  # Student-t, 2 nu degrees.


def _focus(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, width) factors that leave a third of the frequencies one column, and a third two.

    Among many columns, a kernel on all of them at once blurs what happens in any one.
    """
    factors = np.ones((count, width))
    for kept in range(1, min(3, width)):
        # Runs of Sobol points are evenly spread. Every third point would not be.
        rows = np.arange((kept - 1) * count // 3, kept * count // 3)
        first = np.linspace(0, width, len(rows), endpoint=False).astype(np.int64)
        second = (first + rng.integers(1, width, len(rows))) % width
        factors[rows] = 0
        for columns in (first, second)[:kept]:
            # Agents lie closer together in fewer columns.
            factors[rows, columns] = np.sqrt(2 * width / kept)
    return factors
