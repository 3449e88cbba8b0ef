"""The view of each column's mean and spread."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.views.base import RESOLUTION, Rank, Request, View
from mf_scale.storage.records import stored

_LEAST_WEIGHT = 0.03  # A moment that looks like noise may be the true state of a small population.
_IGNORED = 1e-9  # The weight of a moment that never varied.


@stored(view="moments")
class MomentsView(View):
    name, uses_moments = "moments", True

    @classmethod
    def widest(cls, rank: Rank, rows: int, features: int, columns: int, actions: int) -> int:
        return 2 * columns

    @staticmethod
    def summary(averages: Tensor) -> Tensor:
        return means_and_spreads(averages)

    def reduce(self, centred: Tensor, request: Request) -> tuple[Self, Tensor]:
        """The weights standardise each moment, and shrink it by the share of it that is noise."""
        variances = centred.var(0, correction=0)
        signal = 1 - request.summaries.noise.moments.to(variances) / variances
        weights = signal.clamp_min(_LEAST_WEIGHT) * variances.rsqrt()
        return self, torch.where(variances > (10 * RESOLUTION) ** 2, weights, _IGNORED)

    def summary_errors(self, noise: SamplingNoise, draw: Callable[[int], np.ndarray]) -> Tensor:
        draws = self.mean.new_tensor(draw(len(self.mean)))
        if noise.joint is None:
            return draws * noise.moments.to(draws).sqrt()
        # A skewed column's mean and spread err together. The symmetric root has no arbitrary signs.
        variances, directions = torch.linalg.eigh(noise.joint[:, : len(self.mean)].to(draws))
        return draws @ (directions * variances.clamp_min(0).sqrt()) @ directions.T
