"""The functions of state and action that the dynamics are a sum of."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.observed import Observed
from mf_scale.embedding.views.bumps import with_bumps
from mf_scale.kernels.stationary import RBF
from mf_scale.ridge.algebra import identity
from mf_scale.ridge.basis import Basis
from mf_scale.ridge.evidence import block_numbers
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.pivoting import farthest_points
from mf_scale.storage.records import stored

_ALONE, _TOGETHER = [1.2, 0.5, 0.2], [1.5, 0.8]  # Lengthscales for one coordinate, and for two.
_NOISE_WIDTHS = 4  # Detail that is finer than a few deviations of the noise cannot be learned.
_SPACING = 0.7  # Between centres, in lengthscales.
_MOST_ALONE, _MOST_TOGETHER, _MOST_BY_ACTION, _MOST_COARSE = 32, 256, 192, 16


@stored()
@dataclass(frozen=True, eq=False)
class Surface:
    """Fitted functions: the sum of `table`, of shape (raw features, factors, targets), times both."""

    quadratics: Tensor
    table: Tensor

    def __call__(self, states: Tensor, taken: Tensor) -> Tensor:
        return self.of(with_bumps(states, self.quadratics), factors(states, taken, self.quadratics))

    def of(self, raw: Tensor, factors: Tensor) -> Tensor:
        by_factor = (raw @ self.table.flatten(1)).unflatten(1, self.table.shape[1:])
        return (by_factor * factors[:, :, None]).sum(1)


@dataclass(frozen=True, eq=False)
class Features:
    """Blocks that each get their own ridge, so that a fit is as simple as the data allows.

    Each feature is a shared one times a factor. The shared ones are a constant, the present columns
    and Gaussian bumps. The factors are 1, the action's features and the earlier actions'.

    Attributes:
        quadratics: [1, x, x^2] @ quadratics gives the bumps' logarithms.
        whitening: turns each block of `raw` bumps into the Nystrom features of an RBF kernel.
        widths: of the shared blocks.
        places, factors, numbers: each feature's shared one, its factor and its block.
        lags: how many steps ago each feature's action was taken, or -1 if it has none.
    """

    quadratics: Tensor
    whitening: Tensor
    widths: list[int]
    places: Tensor
    factors: Tensor
    numbers: Tensor
    lags: Tensor

    @classmethod
    def fit(cls, sample: Observed, rows: int, is_coarse: bool = False) -> "Features":
        """A log with more `rows` gets more centres. Coarse features are quick to fit."""
        present, design = sample.layout.present, sample.design
        points, noise = sample.before[:, :present], sample.noise.diagonal()
        noise, every = pad(noise, (0, present - len(noise))), identity(points)
        scales = slice(0, 1 if is_coarse else None)
        most = _MOST_COARSE if is_coarse else min(round(2 * rows**0.5), _MOST_TOGETHER)
        # Until a hidden cause has taken shape, it is safer to keep its effects linear.
        curved = sample.layout.visible(every).T if is_coarse else every
        spans = [(one, each, _MOST_ALONE) for each in _ALONE[scales] for one in curved]
        broad = 1 + present + len(spans)
        spans += [
            (curved.sum(0), (len(curved) / 2) ** 0.5 * each, most) for each in _TOGETHER[scales]
        ]
        found = [bumps(points, _rates(used, width, noise), count) for used, width, count in spans]
        quadratics, whitenings = zip(*found, strict=True)
        widths = [1] * (1 + present) + list(map(len, whitenings))
        shared = points.new_tensor(range(sum(widths))).long().split(widths)

        blocks = [(each, range(1), -1) for each in shared]
        linear = shared[0], torch.cat(shared[1 : 1 + present])
        for group in design.groups:
            own = range(1 + group.start, 1 + group.stop)
            room = _MOST_BY_ACTION // len(design.groups) // len(own)
            # A lone coordinate has few bumps, so the finer ones can be specific to an action too.
            bent = [each[:room] for each in (shared[broad:] if present == 1 else [shared[broad]])]
            blocks += [(each, own, 0) for each in (linear if is_coarse else (*linear, *bent))]
        terms, first = design.lasting.shape[1], 1 + design.effects.shape[1]
        cuts = range(first, first + (sample.layout.lags + 1) * terms, terms)
        for lag, cut in enumerate(pairwise(cuts), start=1):
            blocks += [
                (each, range(*cut), lag) for each in (linear[0], linear[1][: sample.layout.moving])
            ]
        pairs = [torch.cartesian_prod(each.new_tensor(own), each).T for each, own, _ in blocks]
        factors, places = torch.cat(pairs, dim=1)
        numbers = block_numbers(pairs)
        return cls(
            torch.cat(quadratics, dim=1),
            torch.block_diag(points.new_ones(1, 1), every, *whitenings),
            widths,
            places,
            factors,
            numbers,
            numbers.new_tensor([lag for *_, lag in blocks])[numbers],
        )

    def __call__(self, states: Tensor, taken: Tensor) -> Tensor:
        return self.of(with_bumps(states, self.quadratics), factors(states, taken, self.quadratics))

    def of(self, raw: Tensor, factors: Tensor) -> Tensor:
        # Rows are gathered faster than columns.
        return ((self.whitening.T @ raw.T)[self.places] * factors.T.contiguous()[self.factors]).T

    def blocks(self, states: Tensor, taken: Tensor) -> list[Tensor]:
        return list(self(states, taken).split(self.numbers.bincount().tolist(), dim=1))

    def shared(self, states: Tensor) -> list[Tensor]:
        """The blocks that ignore all actions."""
        return list(
            (with_bumps(states, self.quadratics) @ self.whitening).split(self.widths, dim=1)
        )

    def surface(self, weights: Tensor) -> Surface:
        """From (features, targets) weights."""
        table = weights.new_zeros(
            len(self.whitening), int(self.factors.max()) + 1, weights.shape[1]
        )
        table[self.places, self.factors] = weights
        return Surface(self.quadratics, (self.whitening @ table.flatten(1)).view_as(table))


def factors(states: Tensor, taken: Tensor, quadratics: Tensor) -> Tensor:
    past = states[:, len(quadratics) // 2 :]
    return torch.cat([torch.ones_like(taken[:, :1]), taken, past], dim=1)


def bumps(points: Tensor, rates: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The quadratics and whitening of one block. `rates` are one over its lengthscales."""
    scaled = (points * rates)[:, rates > 0]
    rows = farthest_points(scaled, most, _SPACING)
    pairs = Pairs(scaled, rows.new_zeros(len(scaled)))
    centres, squares = (points[rows] * rates).T, rates[:, None].square().expand(-1, len(rows))
    terms = -centres.square().sum(0, keepdim=True) / 2, rates[:, None] * centres, -squares / 2
    return torch.cat(terms), Basis.at(PairKernel(RBF(), 1, 0.0), pairs, rows).whitening


def _rates(used: Tensor, lengthscale: float, noise: Tensor) -> Tensor:
    return used / (lengthscale**2 + _NOISE_WIDTHS**2 * float((used * noise).max())) ** 0.5
