"""How the size of a regression's errors varies from row to row."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.ridge.algebra import squared_distances
from mf_scale.ridge.evidence import LEAST_VARIANCE, BlockRidge
from mf_scale.storage.records import stored

_MOST_COLUMNS, _ANCHORS, _ROUNDS = 64, 64, 4
_KNOTS, _REACH = 8, 3.0  # The second is in deviations.
_MOST_SCORE = 4.0  # Over the expected size. One wild error must not widen its neighbours' bars.


@stored()
@dataclass(frozen=True, eq=False)
class Spread:
    """For one target, a factor on the error bars. It is smooth in the point and in the fitted value.

    Attributes:
        columns: the coordinates that it reads, with their `centre` and `scales`.
        knots: quantiles of the fitted values.
        anchors: points, around each of which the factor may differ, as far as its `reach`.
        weights: on the `_blocks`, for the factor's logarithm. That stays within the `bounds`.
    """

    columns: Tensor
    centre: Tensor
    scales: Tensor
    knots: Tensor
    anchors: Tensor
    reach: Tensor
    weights: Tensor
    bounds: Tensor

    @classmethod
    def fit(
        cls, anchors: Tensor, points: Tensor, fitted: Tensor, sizes: Tensor
    ) -> tuple["Spread", Tensor]:
        """A gamma regression of the errors' `sizes`. Also gives each row's factor, had it been left out."""
        sizes = sizes / sizes.mean().clamp_min(1e-300)
        blank = cls._without_weights(anchors, points, fitted, sizes)
        blocks, logs = blank._blocks(points, fitted), torch.zeros_like(sizes)
        centred = [each - each.mean(0) for each in blocks]
        for _ in range(_ROUNDS):
            targets = logs + (sizes / logs.exp()).clamp_max(_MOST_SCORE) - 1
            (fit,), residuals, _ = BlockRidge.fit(centred, (targets - targets.mean())[:, None])
            logs = targets - residuals[:, 0]
        whitened = torch.linalg.solve_triangular(fit.lower, torch.cat(centred, 1).T, upper=False)
        leverages = (whitened.square().sum(0) / (residuals.var() + LEAST_VARIANCE)).clamp_max(0.9)
        own = torch.cat(blocks, dim=1) @ fit.mean
        bounds = own.quantile(own.new_tensor([0.002, 0.998]))
        left_out = (own - residuals[:, 0] * leverages / (1 - leverages)).clamp(*bounds)
        return replace(blank, weights=fit.mean, bounds=bounds), left_out.exp()

    @classmethod
    def _without_weights(
        cls, anchors: Tensor, points: Tensor, fitted: Tensor, sizes: Tensor
    ) -> "Spread":
        """The points are in random order."""
        centre, scales = points.mean(0), points.std(0) + 1e-9 * points.abs().amax() + 1e-30
        bearing = ((sizes.clamp_max(_MOST_SCORE) - 1) @ (points - centre) / scales).abs()
        columns = bearing.argsort(descending=True, stable=True)[:_MOST_COLUMNS]
        some = points[:_ANCHORS]
        return cls(
            columns=columns,
            centre=centre[columns],
            scales=scales[columns],
            knots=fitted.quantile(fitted.new_tensor(np.linspace(0.01, 0.99, _KNOTS + 1))),
            anchors=anchors[:_ANCHORS].clone(),
            reach=squared_distances(some, some).clamp_min(0).median() / 4 + 1e-30,
            weights=fitted[:0],
            bounds=fitted[:0],
        )

    def __call__(self, points: Tensor, fitted: Tensor) -> Tensor:
        logs = torch.cat(self._blocks(points, fitted), dim=1) @ self.weights
        return logs.maximum(self.bounds[0]).minimum(self.bounds[1]).exp()

    def _blocks(self, points: Tensor, fitted: Tensor) -> list[Tensor]:
        standard = (points[:, self.columns] - self.centre) / (_REACH * self.scales)
        standard = _REACH * standard / (1 + standard * standard).sqrt()
        widths = self.knots[1:] - self.knots[:-1] + 1e-9 * self.knots.abs().max() + 1e-30
        ramps = ((fitted[:, None] - self.knots[:-1]) / widths).clamp(0, 1)
        squares = squared_distances(points, self.anchors).clamp_min(0) / self.reach
        return [ramps, standard, standard * standard / 3, (-squares).exp()]
