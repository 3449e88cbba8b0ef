"""The functions of coordinates and action that the dynamics are a sum of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.dynamics.algebra import by_action, identity
from mf_scale.dynamics.observed import Observed
from mf_scale.kernels.stationary import RBF
from mf_scale.ridge.basis import Basis
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.pivoting import farthest_points

_ALONE, _TOGETHER = (1.2, 0.5, 0.2), (1.5, 0.8)  # Lengthscales for one coordinate, and for two.
_NOISE_WIDTHS = 4  # Detail that is finer than a few deviations of the noise cannot be learned.
_SPACING = 0.7  # Between centres, in lengthscales.
_MOST_ALONE, _MOST_TOGETHER, _MOST_BY_ACTION = 32, 256, 192
_LEAST_EXPONENT = -90.0  # Subnormal numbers would be slow.


@dataclass(frozen=True, eq=False)
class Features:
    """Blocks that each get their own ridge, so that a fit is as simple as the data allows.

    They are all linear in the `raw` features: a constant, the coordinates, and Gaussian bumps.

    Attributes:
        quadratics: [1, x, x^2] @ quadratics gives the constant, x and the bumps' logarithms.
        whitening: turns each block of bumps into the Nystrom features of an RBF kernel.
        widths: of the blocks. The last two are the broad and the fine joint one.
        groups: those of the actions' features.
    """

    quadratics: Tensor
    whitening: Tensor
    widths: list[int]
    groups: list[slice]

    @classmethod
    def fit(cls, sample: Observed, rows: int) -> "Features":
        """A log with more `rows` gets more centres."""
        most, scale = min(round(2 * rows**0.5), _MOST_TOGETHER), (sample.width / 2) ** 0.5
        every = identity(sample.before)
        bumps = [_bumps(sample, one, each, _MOST_ALONE) for each in _ALONE for one in every]
        bumps += [_bumps(sample, every.sum(0), scale * each, most) for each in _TOGETHER]
        quadratics, whitenings = zip(*bumps, strict=True)
        linear = identity(quadratics[0].T)[:, : 1 + sample.width]
        return cls(
            torch.cat([linear, *quadratics], dim=1),
            torch.block_diag(identity(linear), *whitenings),
            [1] * (1 + sample.width) + list(map(len, whitenings)),
            sample.design.groups,
        )

    def __call__(self, points: Tensor, taken: Tensor) -> Tensor:
        return self.copied(self.raw(points) @ self.whitening, taken)

    def raw(self, points: Tensor) -> Tensor:
        powers = torch.column_stack([points.new_ones(len(points)), points, points.square()])
        raw = powers @ self.quadratics
        raw[:, 1 + points.shape[1] :].clamp_min_(_LEAST_EXPONENT).exp_()
        return raw

    def copied(self, shared: Tensor, taken: Tensor) -> Tensor:
        """All the features, from the shared ones."""
        return torch.cat(self._blocks(shared, taken), dim=1)

    def shared(self, points: Tensor) -> list[Tensor]:
        """The blocks that ignore the action."""
        return list((self.raw(points) @ self.whitening).split(self.widths, dim=1))

    def blocks(self, points: Tensor, taken: Tensor) -> list[Tensor]:
        """The shared blocks, and then the actions' departures from them: three for each group."""
        return self._blocks(self.raw(points) @ self.whitening, taken)

    def gradient(self, points: Tensor, raw: Tensor, coefficients: Tensor) -> Tensor:
        """(m, k) that of raw @ coefficients. Each row may have its own coefficients."""
        first = 1 + points.shape[1]
        rates = (raw * coefficients)[:, first:] @ self.quadratics[1:, first:].T
        linear, square = rates.chunk(2, dim=1)
        return coefficients[..., 1:first] + linear + 2 * points * square

    def summed_slopes(self, points: Tensor, raw: Tensor, directions: Tensor) -> Tensor:
        """For each of c sets of (m, k) `directions`, the sum of the raw features' derivatives."""
        first, moves = 1 + points.shape[1], torch.cat([directions, 2 * points * directions], dim=2)
        weighted = moves.mT.flatten(0, 1) @ raw
        weighted[:, :first] = moves.sum(1).view(-1, 1)
        return (weighted.unflatten(0, (len(moves), -1)) * self.quadratics[1:]).sum(1)

    def _blocks(self, whitened: Tensor, taken: Tensor) -> list[Tensor]:
        shared = whitened.split(self.widths, dim=1)
        linear = whitened[:, 1 : 1 + len(self.quadratics) // 2]
        blocks = list(shared)
        for group in (taken[:, each] for each in self.groups):
            broad = shared[-2][:, : _MOST_BY_ACTION // len(self.groups) // group.shape[1]]
            blocks += [by_action(each, group) for each in (shared[0], linear, broad)]
        return blocks


def _bumps(log: Observed, seen: Tensor, lengthscale: float, most: int) -> tuple[Tensor, Tensor]:
    """The quadratics and whitening of one block. `seen` has ones for the columns that it uses."""
    noise = float((seen * log.noise.diagonal()).max())
    rates = seen / (lengthscale**2 + _NOISE_WIDTHS**2 * noise) ** 0.5
    points = (log.before * rates)[:, seen > 0]
    rows = farthest_points(points, most, _SPACING)
    pairs = Pairs(points, rows.new_zeros(len(points)))
    centres, squares = (log.before[rows] * rates).T, rates[:, None].square().expand(-1, len(rows))
    terms = -centres.square().sum(0, keepdim=True) / 2, rates[:, None] * centres, -squares / 2
    return torch.cat(terms), Basis.at(PairKernel(RBF(), 1, 0.0), pairs, rows).whitening
