"""The outer kernel of the paper's deep-sets form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.ridge.pairs import PairKernel, Pairs


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedKernel(PairKernel):
    """The inner product of the features 1{gate_r . q > 0} q / sqrt(l), for l gates.

    A point holds l coordinates for each class, and then any context. A pair's q is its own class's
    coordinates with that context, so there is one term for each class on the left.
    """

    gates: Tensor

    @property
    def terms(self) -> int:
        return self.classes

    def lefts(self, points: Tensor) -> list[Tensor]:
        return [self._features(q) for q in self._inputs(points).unbind(1)]

    def rights(self, pairs: Pairs) -> list[Tensor]:
        return [self._features(self._own_inputs(pairs))] * self.classes

    def factors(self, pairs: Pairs) -> list[Tensor]:
        chosen = self.variance * torch.eye(self.classes, device=pairs.points.device).double()
        return [each[:, None].expand(-1, len(pairs.points)) for each in chosen]

    def diagonal(self, pairs: Pairs) -> Tensor:
        q = self._own_inputs(pairs)
        return self.variance * q.square().sum(1) * (q @ self.gates > 0).double().mean(1)

    def _inputs(self, points: Tensor) -> Tensor:
        """(m, classes, l + c)."""
        width, length = self.gates.shape
        blocks = points[:, : self.classes * length].unflatten(1, (self.classes, length))
        context = points[:, None, points.shape[1] - (width - length) :]
        return torch.cat([blocks, context.expand(-1, self.classes, -1)], dim=2)

    def _own_inputs(self, pairs: Pairs) -> Tensor:
        return self._inputs(pairs.points).take_along_dim(pairs.classes[:, None, None], dim=1)[:, 0]

    def _features(self, q: Tensor) -> Tensor:
        is_open = (q @ self.gates > 0).double() * self.gates.shape[1] ** -0.5
        return (is_open[:, :, None] * q[:, None, :]).flatten(1)
