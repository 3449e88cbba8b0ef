"""A fitted function of plain rows of numbers."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.backends.products.choose import for_predictions
from mf_scale.data.arrays import Array, to_floats
from mf_scale.data.outliers import reined
from mf_scale.embedding.agent_sample import column_scales
from mf_scale.kernels.base import Kernel, Linear
from mf_scale.kernels.stationary import Radial
from mf_scale.ridge.error_bars import ErrorBars
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.patches import Patches
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_REACH, _LEAST_REACH = 100, 1e3  # In robust standard deviations, and in lengthscales.
_ROWS = 1024


def column_reach(sample: Tensor) -> Tensor:
    """How far from its median a column's values can be ordinary. The `sample` is in random order."""
    return _REACH * sample.new_tensor(column_scales(sample[:_ROWS].numpy(force=True)))


def row_kernel(kernel: Kernel) -> PairKernel:
    return PairKernel(kernel.unscaled(), 1, 1.0, kernel.variance)


@stored()
@dataclass(frozen=True, eq=False)
class Scaling:
    """From the raw columns to the kernel's input. Points beyond the `reach` are drawn in."""

    centre: Tensor
    lengthscales: Tensor
    reach: Tensor | None = None

    @classmethod
    def of(cls, kernel: Kernel, sample: Tensor, weights: Tensor, has_intercept: bool) -> "Scaling":
        """Centring leaves a radial kernel unchanged, and gives a linear one a free intercept."""
        centre = sample.median(0).values * isinstance(kernel, Radial)
        if isinstance(kernel, Linear) and has_intercept:
            centre = weights @ sample / weights.sum()
        lengthscales, reach = centre.new_tensor(kernel.lengthscale), None
        if isinstance(kernel, Radial):
            reach = (column_reach(sample) / lengthscales).clamp_min(_LEAST_REACH)
        return cls(centre, lengthscales, reach)

    def __call__(self, rows: Array) -> Tensor:
        points = (send(to_floats(rows), self.centre.device) - self.centre).div_(self.lengthscales)
        if self.reach is None:
            return points
        # A CPU finds the extremes far quicker than it reins points in, but a GPU would wait for them.
        is_near = points.is_cpu and max(map(abs, points.aminmax())) <= _LEAST_REACH
        return points if is_near else reined(points, self.reach)


@stored(without=("kernel",))
@dataclass(frozen=True, eq=False)
class RowFunction:
    """f(x) = intercept + sum_i coefficients_i K(scaling(x), points_i), with a column for each target.

    Any `patches` add to that.
    """

    kernel: PairKernel
    scaling: Scaling
    points: Tensor
    coefficients: Tensor
    intercept: Tensor
    patches: Patches | None = None

    def to(self, device: torch.device) -> "RowFunction":
        return moved_to(self, device)

    def mean_at(self, points: Tensor) -> Tensor:
        return self.intercept + self._evaluator.from_coupled(
            points, [self.kernel.variance * self.coefficients]
        )

    def with_bars(self, points: Tensor, bars: ErrorBars | None) -> tuple[Tensor, ...]:
        """The means, and with `bars` the standard deviations."""
        means = self.mean_at(points)
        shifts, doubts = self.patches(points) if self.patches else (0, 1)
        if bars is None:
            return (means + shifts,)
        deviations = bars.at(Pairs.of(points)) * doubts
        return means + shifts, bars.calibrated(deviations, points, means - self.intercept)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.kernel, Pairs.of(self.points), for_predictions, torch.float64)
