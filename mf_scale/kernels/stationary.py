"""Kernels that depend only on the difference of their arguments, and so have Fourier features."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from scipy import special
from torch import Tensor

from mf_scale.kernels.base import Kernel

LOG2_E = math.log2(math.e)  # On some CPUs, torch's exp2 is three times as fast as its exp.


class Stationary(Kernel, ABC):
    @abstractmethod
    def frequencies(self, gaussian: ndarray, uniform: ndarray, rng: Generator) -> ndarray:
        """Draws from the spectral density, given (F, d) Gaussian and (F, 1) uniform ones."""


class Multiscale(Stationary):
    """A mixture of RBF kernels, with lengthscales from 1/4 to 2.

    A kernel on many columns at once blurs what happens in any one of them. So a third of the
    frequencies see only one column, and another third see only two.
    """

    name = "multiscale"

    def frequencies(self, gaussian: ndarray, uniform: ndarray, rng: Generator) -> ndarray:
        (count, width), factors = gaussian.shape, np.ones_like(gaussian)
        for seen in range(1, min(3, width)):
            # Consecutive Sobol points are evenly spread, whereas every third point would not be.
            rows = np.arange((seen - 1) * count // 3, seen * count // 3)
            first = np.linspace(0, width, len(rows), endpoint=False).astype(np.int64)
            second = (first + rng.integers(1, width, len(rows))) % width
            factors[rows] = 0
            for columns in (first, second)[:seen]:
                # Distances are shorter in fewer columns, so the frequencies must be higher.
                factors[rows, columns] = np.sqrt(2 * width / seen)
        return gaussian / 2 ** np.interp(uniform, (0, 1), (-2, 1)) * factors


class Radial(Stationary):
    """A function of s = stretch * |x - y|^2. The methods that take s overwrite it, for speed."""

    stretch: ClassVar[float]
    needs_float64: ClassVar[bool] = False

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(x.shape[0])

    @abstractmethod
    def profile(self, s: Tensor) -> Tensor:
        """k(x, y)."""

    @abstractmethod
    def slope(self, s: Tensor) -> Tensor:
        """-2 dk / d|x - y|^2."""


class RBF(Radial):
    """exp(-|x - y|^2 / 2)."""

    name, stretch = "rbf", -0.5

    def profile(self, s: Tensor) -> Tensor:
        return s.clamp_(-_largest_exponent(s), 0).mul_(LOG2_E).exp2_()

    def slope(self, s: Tensor) -> Tensor:
        return self.profile(s)

    def formula(self, x: Any, y: Any) -> Any:
        return (-x.sqdist(y) / 2).exp()

    def frequencies(self, gaussian: ndarray, uniform: ndarray, rng: Generator) -> ndarray:
        return gaussian


class Matern(Radial):
    """A polynomial in r = sqrt(s) times exp(-r). The stretch is 2 nu."""

    def frequencies(self, gaussian: ndarray, uniform: ndarray, rng: Generator) -> ndarray:
        nu = self.stretch / 2  # The density is Student's t with 2 nu degrees of freedom.
        return gaussian / np.sqrt(special.gammaincinv(nu, uniform) / nu)

    @staticmethod
    def _distance_and_decay(s: Tensor, least: float = 0.0) -> tuple[Tensor, Tensor]:
        r = s.clamp_(least or torch.finfo(s.dtype).tiny, _largest_exponent(s) ** 2).sqrt_()
        return r, (r * -LOG2_E).exp2_()


class Matern12(Matern):
    """exp(-r). It has a kink at zero, where float32 distances are too coarse."""

    name, stretch, needs_float64 = "matern12", 1.0, True

    def profile(self, s: Tensor) -> Tensor:
        return self._distance_and_decay(s)[1]

    def slope(self, s: Tensor) -> Tensor:
        r, decay = self._distance_and_decay(s, least=1e-10)
        return decay.div_(r)

    def formula(self, x: Any, y: Any) -> Any:
        return (-x.sqdist(y).sqrt()).exp()


class Matern32(Matern):
    """(1 + r) exp(-r)."""

    name, stretch = "matern32", 3.0

    def profile(self, s: Tensor) -> Tensor:
        r, decay = self._distance_and_decay(s)
        return decay.addcmul_(decay, r)

    def slope(self, s: Tensor) -> Tensor:
        return self._distance_and_decay(s, least=1e-10)[1].mul_(3)

    def formula(self, x: Any, y: Any) -> Any:
        r = (3 * x.sqdist(y)).sqrt()
        return (1 + r) * (-r).exp()


class Matern52(Matern):
    """(1 + r + r^2 / 3) exp(-r)."""

    name, stretch = "matern52", 5.0

    def profile(self, s: Tensor) -> Tensor:
        r, decay = self._distance_and_decay(s)
        return decay.addcmul_(decay, r.addcmul_(r, r, value=1 / 3))

    def slope(self, s: Tensor) -> Tensor:
        r, decay = self._distance_and_decay(s, least=1e-10)
        return decay.addcmul_(decay, r).mul_(5 / 3)

    def formula(self, x: Any, y: Any) -> Any:
        squared = x.sqdist(y)
        r = (5 * squared).sqrt()
        # KeOps passes a float in full precision, but compiles a ratio of integers as float32.
        return (1 + r + squared * (5 / 3)) * (-r).exp()


def _largest_exponent(s: Tensor) -> float:
    """exp(-this) is far below rounding error, but not yet a subnormal number, which would be slow."""
    return -2.5 * math.log(torch.finfo(s.dtype).eps)
