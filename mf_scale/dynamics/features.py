"""The functions of coordinates and action that the dynamics are a sum of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import by_action
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import with_constant
from mf_scale.kernels.stationary import RBF
from mf_scale.ridge.basis import Basis
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.pivoting import farthest_points

_ALONE, _TOGETHER = (1.2, 0.5, 0.2), (1.5, 0.8)  # Lengthscales for one coordinate, and for two.
_NOISE_WIDTHS = 4  # Detail that is finer than a few deviations of the noise cannot be learned.
_SPACING = 0.7  # Between centres, in lengthscales.
_MOST_ALONE, _MOST_TOGETHER, _MOST_BY_ACTION = 32, 256, 192


@dataclass(frozen=True, eq=False)
class _Smooth:
    """Nystrom features of an RBF kernel on some `columns`."""

    columns: slice
    lengthscale: float
    basis: Basis

    @classmethod
    def fit(cls, log: Observed, columns: slice, lengthscale: float, most: int) -> "_Smooth":
        noise = float(log.noise.diagonal()[columns].max())
        lengthscale = (lengthscale**2 + _NOISE_WIDTHS**2 * noise) ** 0.5
        pairs = _pairs(log.before[:, columns] / lengthscale)
        rows = farthest_points(pairs.points, most, _SPACING)
        return cls(columns, lengthscale, Basis.at(PairKernel(RBF(), 1, 0.0), pairs, rows))

    def __call__(self, points: Tensor) -> Tensor:
        return self.basis.features(_pairs(points[:, self.columns] / self.lengthscale))


@dataclass(frozen=True, eq=False)
class Features:
    """Blocks that each get their own ridge, so that a fit is as simple as the data allows."""

    alone: list[_Smooth]
    together: list[_Smooth]

    @classmethod
    def fit(cls, sample: Observed, rows: int) -> "Features":
        """A log with more `rows` gets more centres."""
        most, scale = min(round(2 * rows**0.5), _MOST_TOGETHER), (sample.width / 2) ** 0.5
        columns = [slice(column, column + 1) for column in range(sample.width)]
        return cls(
            [_Smooth.fit(sample, one, each, _MOST_ALONE) for each in _ALONE for one in columns],
            [_Smooth.fit(sample, slice(None), scale * each, most) for each in _TOGETHER],
        )

    def __call__(self, points: Tensor, taken: Tensor) -> Tensor:
        return torch.cat(self.blocks(points, taken), dim=1)

    def shared(self, points: Tensor) -> list[Tensor]:
        """The blocks that ignore the action. The last two are the broad and the fine joint one."""
        smooth = (each(points) for each in (*self.alone, *self.together))
        return [*with_constant(points).split(1, dim=1), *smooth]

    def blocks(self, points: Tensor, taken: Tensor) -> list[Tensor]:
        """The shared blocks, and then three for each action's departure from them."""
        shared = self.shared(points)
        broad = shared[-2][:, : _MOST_BY_ACTION // taken.shape[1]]
        return [*shared, taken, by_action(points, taken), by_action(broad, taken)]


def _pairs(points: Tensor) -> Pairs:
    return Pairs(points, points.new_zeros(len(points), dtype=torch.int64))
