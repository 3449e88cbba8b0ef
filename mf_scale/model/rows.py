"""A fitted function of plain rows of numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products.choose import checked
from mf_scale.data.arrays import Array, to_floats
from mf_scale.kernels.base import Kernel, Linear
from mf_scale.kernels.stationary import Radial
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.runtime.devices import moved_to
from mf_scale.storage.records import stored


def row_kernel(kernel: Kernel) -> PairKernel:
    return PairKernel(kernel.unscaled(), 1, 1.0, kernel.variance)


@stored()
class Scaling(NamedTuple):
    """From the raw columns to the kernel's input."""

    centre: Tensor
    lengthscales: Tensor

    @classmethod
    def of(cls, kernel: Kernel, sample: Tensor, weights: Tensor, has_intercept: bool) -> "Scaling":
        """Centring leaves a radial kernel unchanged, and gives a linear one a free intercept."""
        centre = sample.median(0).values * isinstance(kernel, Radial)
        if isinstance(kernel, Linear) and has_intercept:
            centre = weights @ sample / weights.sum()
        return cls(centre, centre.new_tensor(kernel.lengthscale))

    def __call__(self, rows: Array) -> Tensor:
        return (to_floats(rows).to(self.centre.device) - self.centre).div_(self.lengthscales)


@stored(without=("kernel", "backend"))
@dataclass(frozen=True, eq=False)
class RowFunction:
    """f(x) = intercept + sum_i coefficients_i K(scaling(x), points_i), with a column for each target."""

    kernel: PairKernel
    scaling: Scaling
    points: Tensor
    coefficients: Tensor
    intercept: Tensor
    backend: str = "torch"

    def to(self, device: torch.device) -> "RowFunction":
        scaling = Scaling(*(each.to(device) for each in self.scaling))
        return replace(moved_to(self, device), scaling=scaling, backend="torch")

    def mean_at(self, points: Tensor) -> Tensor:
        return self.intercept + self._evaluator.from_coupled(
            points, [self.kernel.variance * self.coefficients]
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.kernel, Pairs.of(self.points), checked(self.backend), torch.float64)
